# A host project, which .ci/package builds against each form of the library. It sets no build type and no -march.
cmake_minimum_required(VERSION 3.22)
project(host LANGUAGES CXX)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(PULLBACK_URL)
  include(FetchContent)
  FetchContent_Declare(pullback GIT_REPOSITORY ${PULLBACK_URL} GIT_TAG main)
  FetchContent_MakeAvailable(pullback)
  if(TARGET pullback_program OR TARGET pullback_tests OR CMAKE_BUILD_TYPE OR CMAKE_CXX_FLAGS
     OR CMAKE_RUNTIME_OUTPUT_DIRECTORY OR DEFINED CPACK_GENERATOR)
    message(FATAL_ERROR "pullback's program, tests or settings leaked into its parent")
  endif()
else()
  find_package(pullback 0.1 REQUIRED COMPONENTS cli lm)
endif()

set(example ../../examples/custom_op)
pullback_add_ops(snake HEADERS ${example}/snake.h CUDA ${example}/snake.cu)

add_library(middle STATIC middle.cpp)
target_include_directories(middle PRIVATE ${example})
target_compile_options(middle PRIVATE -ffunction-sections -fdata-sections -Wall -Wextra -Werror)
target_link_libraries(middle PRIVATE snake)

add_executable(host host.cpp)
target_link_libraries(host PRIVATE middle)
target_link_options(host PRIVATE LINKER:--gc-sections)
