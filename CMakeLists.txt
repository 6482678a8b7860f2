cmake_minimum_required(VERSION 3.22)
project(pullback VERSION 0.1.0 DESCRIPTION "A small tensor and autograd runtime with checked gradients" LANGUAGES CXX)

option(PULLBACK_CUDA "Build the CUDA backend" OFF)
option(PULLBACK_NATIVE "Tune CPU code for this machine" OFF)
option(PULLBACK_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PULLBACK_WERROR "Treat warnings as errors" OFF)
option(PULLBACK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON) # so that the static library can go into a shared one
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/PullbackOps.cmake)

add_subdirectory(src)
add_subdirectory(tools)
if(PULLBACK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
