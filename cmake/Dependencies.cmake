# Each library comes from the system if it is there, and from a pinned download otherwise. All are used as headers only.
include(FetchContent)

# pullback_header_library(<name> <header> <folder of the headers in the repository> <git URL> <tag>)
function(pullback_header_library name header folder url tag)
  find_path(PULLBACK_${name}_INCLUDE_DIR ${header} PATH_SUFFIXES eigen3)
  set(include_dir ${PULLBACK_${name}_INCLUDE_DIR})
  if(NOT include_dir)
    # SOURCE_SUBDIR names no folder, so the library's own CMake project is not run.
    FetchContent_Declare(pullback_${name} GIT_REPOSITORY ${url} GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(pullback_${name})
    set(include_dir ${pullback_${name}_SOURCE_DIR}/${folder})
  endif()
  add_library(pullback_deps::${name} INTERFACE IMPORTED)
  target_include_directories(pullback_deps::${name} INTERFACE ${include_dir})
endfunction()

pullback_header_library(eigen Eigen/Core . https://gitlab.com/libeigen/eigen.git 3.4.0)
pullback_header_library(json nlohmann/json.hpp include https://github.com/nlohmann/json.git v3.11.2)
pullback_header_library(fmt fmt/format.h include https://github.com/fmtlib/fmt.git 9.1.0)
pullback_header_library(cli11 CLI/CLI.hpp include https://github.com/CLIUtils/CLI11.git v2.1.2)
if(PULLBACK_TESTS)
  pullback_header_library(doctest doctest/doctest.h . https://github.com/doctest/doctest.git v2.4.9)
endif()

# Threads are ours to place, and Debian has no static fmt.
target_compile_definitions(pullback_deps::eigen INTERFACE EIGEN_DONT_PARALLELIZE)
target_compile_definitions(pullback_deps::fmt INTERFACE FMT_HEADER_ONLY)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
