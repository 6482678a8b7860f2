# pullback_add_ops(<name> HEADERS <header>... [SOURCES <file>...] [CUDA <file>...] [OPS <type>...] [NO_PROGRAM])
#
# Adds a static library <name>, with `void register_<name>(pb::Registry&)` in <register_<name>.h>; a program <name>
# (the target <name>_program) with ops, check, replay and bench; and a test <name>_check. See docs/writing-an-op.md.
cmake_policy(VERSION 3.22)
include(${CMAKE_CURRENT_LIST_DIR}/PullbackFindOps.cmake)

# A macro, since a function cannot enable a language.
macro(pullback_add_ops name)
  pullback_find_nvcc(${name} ${ARGN})
  if(pullback_use_nvcc)
    enable_language(CUDA)
  endif()
  pullback_add_op_targets(${name} ${ARGN})
  enable_testing()
endmacro()

# pullback_add_c_library(<name> [OPS <name given to pullback_add_ops>...])
#
# Adds a shared library that exports the C API and nothing else, over the built-in ops and those. See docs/c-api.md.
function(pullback_add_c_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "OPS")
  if(DEFINED arg_UNPARSED_ARGUMENTS OR NOT TARGET pullback::c_core)
    message(FATAL_ERROR "usage: pullback_add_c_library(<name> [OPS <ops>...]), with pullback built with PULLBACK_C_API")
  endif()
  add_library(${name} SHARED)
  pullback_link_c_api(${name} pb_* pullback::pullback ${arg_OPS})
  get_target_property(headers pullback::c_core INTERFACE_INCLUDE_DIRECTORIES)
  target_include_directories(${name} INTERFACE ${headers})
endfunction()

# pullback_link_c_api(<target> <symbols to export> <ops>...), where pullback::pullback stands for the built-in ops.
function(pullback_link_c_api target exports)
  set(includes "")
  set(calls "")
  foreach(ops IN LISTS ARGN)
    if(ops STREQUAL pullback::pullback)
      set(register add_builtin_ops)
    elseif(TARGET ${ops})
      string(MAKE_C_IDENTIFIER register_${ops} register)
      string(APPEND includes "#include <${register}.h>\n")
    else()
      message(FATAL_ERROR "${target}: ${ops} is not a name that was given to pullback_add_ops")
    endif()
    string(APPEND calls "  ${register}(registry);\n")
  endforeach()
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated/${target})
  file(CONFIGURE OUTPUT ${generated}/ops.cpp @ONLY CONTENT [[
#include <pullback/core/registry.h>
@includes@
namespace pb::c_api {
void add_ops(Registry& registry) {
@calls@}
}
]])
  file(CONFIGURE OUTPUT ${generated}/exports.map CONTENT "{ global: ${exports}; local: *; };\n")
  target_sources(${target} PRIVATE ${generated}/ops.cpp)
  target_link_libraries(${target} PRIVATE pullback::c_core ${ARGN})
  # Naming one function brings in the file that has them all. OpenMP's threads outlive a dlclose, so nothing unloads.
  target_link_options(${target} PRIVATE LINKER:--undefined=pb_api_version LINKER:-z,nodelete
                      LINKER:--version-script=${generated}/exports.map)
endfunction()

# What the kernel helpers need of nvcc.
function(pullback_nvcc_flags variable)
  set(${variable} -std=c++20 --expt-relaxed-constexpr --extended-lambda -Xfatbin=-compress-all PARENT_SCOPE)
endfunction()

function(pullback_drop_old_architectures variable)
  list(FILTER ${variable} EXCLUDE REGEX "^[1-7][0-9](-real|-virtual)?$")
  set(${variable} "${${variable}}" PARENT_SCOPE)
endfunction()

# Sets pullback_use_nvcc, and what enable_language(CUDA) then needs.
function(pullback_find_nvcc name)
  set(pullback_use_nvcc OFF PARENT_SCOPE)
  if(NOT "CUDA" IN_LIST ARGN)
    return()
  endif()
  get_target_property(architectures pullback::pullback PULLBACK_CUDA_ARCHITECTURES)
  if(NOT architectures)
    message(STATUS "${name}: leaving out the CUDA files, since pullback was built without CUDA")
    return()
  endif()
  if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME
                 PATHS /usr/local/cuda PATH_SUFFIXES bin)
  endif()
  if(DEFINED CMAKE_CUDA_COMPILER AND NOT CMAKE_CUDA_COMPILER)
    message(STATUS "${name}: leaving out the CUDA files, since there is no nvcc; CMAKE_CUDA_COMPILER can name it")
    return()
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" PARENT_SCOPE)
  endif()
  set(pullback_use_nvcc ON PARENT_SCOPE)
endfunction()

function(pullback_add_op_targets name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_PROGRAM" "" "HEADERS;SOURCES;CUDA;OPS")
  if(DEFINED arg_UNPARSED_ARGUMENTS OR NOT arg_HEADERS)
    message(FATAL_ERROR "usage: pullback_add_ops(<name> HEADERS <header>... [SOURCES <file>...] [CUDA <file>...] "
                        "[OPS <type>...] [NO_PROGRAM])")
  endif()
  set(headers "")
  foreach(header IN LISTS arg_HEADERS)
    cmake_path(ABSOLUTE_PATH header NORMALIZE)
    if(NOT EXISTS "${header}")
      message(FATAL_ERROR "pullback_add_ops(${name}): there is no file ${header}")
    endif()
    list(APPEND headers "${header}")
  endforeach()
  if(NOT arg_OPS)
    pullback_find_ops(arg_OPS ${headers})
  endif()
  if(NOT arg_OPS)
    list(JOIN arg_HEADERS ", " files)
    message(FATAL_ERROR "pullback_add_ops(${name}): found no op in ${files}. An op is a struct that holds PB_OP. "
                        "If it is a template or comes from a macro, name its type after OPS.")
  endif()
  list(JOIN arg_OPS ", " types)
  message(STATUS "${name}: registering ${types}")

  string(MAKE_C_IDENTIFIER register_${name} register)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated/${name})
  file(CONFIGURE OUTPUT ${generated}/${register}.h @ONLY CONTENT [[
#pragma once

namespace pb {
class Registry;
}

void @register@(pb::Registry& registry);
]])
  add_library(${name} STATIC ${arg_SOURCES})
  pullback_register_ops(${name} ${register} "${headers}" "${arg_OPS}")
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR};${generated}>")
  target_link_libraries(${name} PUBLIC pullback::pullback)
  if(pullback_use_nvcc)
    pullback_add_kernels(${name} ${arg_CUDA})
  endif()
  if(arg_NO_PROGRAM)
    return()
  endif()

  file(CONFIGURE OUTPUT ${generated}/main.cpp @ONLY CONTENT [[
#include <pullback/cli/ops_program.h>
#include <@register@.h>

int main(int argc, char** argv) { return pb::cli::run_ops_program("@name@", @register@, argc, argv); }
]])
  add_executable(${name}_program ${generated}/main.cpp)
  set_target_properties(${name}_program PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(${name}_program PRIVATE ${name} pullback::cli)
  add_test(NAME ${name}_check COMMAND ${name}_program check)
endfunction()

function(pullback_add_kernels target)
  get_target_property(major pullback::pullback PULLBACK_CUDA_MAJOR)
  if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${major}\\.")
    message(FATAL_ERROR "pullback was built with CUDA ${major}, but ${CMAKE_CUDA_COMPILER} is "
                        "${CMAKE_CUDA_COMPILER_VERSION}. Set CMAKE_CUDA_COMPILER to an nvcc ${major}, or to OFF.")
  endif()
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  pullback_drop_old_architectures(architectures)
  if(NOT architectures)
    get_target_property(architectures pullback::pullback PULLBACK_CUDA_ARCHITECTURES)
  endif()
  pullback_nvcc_flags(flags)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY None)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(${target} PRIVATE pullback::cuda_runtime)
  # Public, since any file that calls an op may be the one whose table the linker keeps.
  target_compile_definitions(${target} PUBLIC PB_CUDA_KERNELS=1)
endfunction()

# Adds to the target `void <function>(pb::Registry&)`, which registers the ops.
function(pullback_register_ops target function headers ops)
  set_target_properties(${target} PROPERTIES PULLBACK_OP_HEADERS "${headers}")
  list(JOIN headers "\"\n#include \"" headers)
  list(JOIN ops ">();\n  registry.add<" ops)
  string(MAKE_C_IDENTIFIER ${function} stem)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/generated/${stem}.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include <pullback/core/registry.h>
#include "@headers@"

void @function@(pb::Registry& registry) {
  registry.add<@ops@>();
}
]])
  target_sources(${target} PRIVATE ${source})
endfunction()
