# pullback_add_python_package(<name> OPS <name given to pullback_add_ops>...)
#
# Adds the Python package <name>, in which <name>.torch has those ops as functions of PyTorch tensors. The target
# <name>_python lays it out in python/ of the build folder, ready for PYTHONPATH, and the component `python` installs it.
# See docs/python.md. This file is installed with the sources beside it.
cmake_policy(VERSION 3.22)

function(pullback_add_python_package name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "OPS")
  if(DEFINED arg_UNPARSED_ARGUMENTS OR NOT arg_OPS OR NOT TARGET pullback::c_core)
    message(FATAL_ERROR "usage: pullback_add_python_package(<name> OPS <ops>...), with pullback built with PULLBACK_C_API")
  endif()
  if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$" OR name MATCHES "^(pullback|torch)$")
    message(FATAL_ERROR "pullback_add_python_package: the name must be a Python identifier other than pullback and "
                        "torch, got ${name}")
  endif()
  pullback_add_python_targets(${name} ${arg_OPS})
endfunction()

function(pullback_add_python_targets name)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(stage ${PROJECT_BINARY_DIR}/python)

  # Each package holds a runtime that no other can see. A shared libpullback must see the one variable of its headers.
  set(exports PyInit__native)
  get_target_property(type pullback::pullback TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    list(APPEND exports _ZN2pb6detail12current_laneE)
  endif()
  add_library(${name}_native MODULE ${here}/host.cpp ${here}/native.cpp ${here}/step.cpp)
  pullback_link_c_api(${name}_native "${exports}" ${ARGN})
  target_compile_definitions(${name}_native PRIVATE Py_LIMITED_API=0x030A0000)
  target_link_libraries(${name}_native PRIVATE pullback::dlpack Python::Module)
  # The generator expression keeps a configuration's name out of the path. The RPATH finds cuBLASLt, if PyTorch brings none.
  set_target_properties(${name}_native PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                        LIBRARY_OUTPUT_DIRECTORY $<1:${stage}/${name}> INSTALL_RPATH_USE_LINK_PATH ON)

  set(headers "")
  foreach(ops IN LISTS ARGN)
    get_target_property(more ${ops} PULLBACK_OP_HEADERS)
    list(APPEND headers ${more})
  endforeach()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${here}/pullback/*.py ${here}/pullback/*.pyi ${here}/pullback/py.typed)
  set(functions ${stage}/${name}/torch/_ops.py)
  add_custom_command(OUTPUT ${functions}
                     COMMAND ${CMAKE_COMMAND} -E copy_directory ${here}/pullback ${stage}/${name}
                     COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${stage}
                             ${Python_EXECUTABLE} -B -m ${name}._write_ops ${functions} ${headers}
                     WORKING_DIRECTORY ${stage}
                     DEPENDS ${name}_native ${sources} ${headers}
                     COMMENT "Writing the Python functions of ${name}" VERBATIM)
  add_custom_target(${name}_python ALL DEPENDS ${functions})

  install(TARGETS ${name}_native LIBRARY DESTINATION ${name} COMPONENT python EXCLUDE_FROM_ALL)
  install(DIRECTORY ${stage}/${name} DESTINATION . COMPONENT python EXCLUDE_FROM_ALL
          PATTERN *.so EXCLUDE PATTERN __pycache__ EXCLUDE PATTERN _write_ops.py EXCLUDE)
endfunction()
