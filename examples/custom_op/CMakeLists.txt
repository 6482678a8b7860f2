cmake_minimum_required(VERSION 3.22)
project(custom_op LANGUAGES CXX)

find_package(pullback 0.1 REQUIRED)

pullback_add_ops(snake HEADERS snake.h CUDA snake.cu)

# The op needs no test code. This shows the checker inside a test suite of your own.
find_package(doctest QUIET)
if(doctest_FOUND)
  add_executable(snake_test snake_test.cpp)
  target_link_libraries(snake_test PRIVATE snake doctest::doctest)
  target_compile_options(snake_test PRIVATE -O0) # doctest is slow to optimise
  add_test(NAME snake_test COMMAND snake_test)
endif()

# libsnake_c.so: the C API, with this op beside the built-in ones.
if(TARGET pullback::c)
  pullback_add_c_library(snake_c OPS snake)
endif()

# python/snake: the op for PyTorch. fit.py uses it.
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND AND TARGET pullback::c)
  pullback_add_python_package(snake OPS snake)
endif()
