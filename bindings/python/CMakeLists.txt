# The Python package. The target pullback_python lays it out in python/ of the build folder, ready for PYTHONPATH, and
# the component `python` installs it.
if(NOT PULLBACK_C_API OR BUILD_SHARED_LIBS)
  message(FATAL_ERROR "PULLBACK_PYTHON needs PULLBACK_C_API=ON and BUILD_SHARED_LIBS=OFF")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
set(stage ${PROJECT_BINARY_DIR}/python)

add_library(pullback_native MODULE host.cpp native.cpp step.cpp)
target_compile_features(pullback_native PRIVATE cxx_std_20)
target_compile_definitions(pullback_native PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(pullback_native PRIVATE pullback::c pullback::dlpack Python::Module)
set_target_properties(pullback_native PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so INSTALL_RPATH $ORIGIN
                      CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${stage}/pullback)
set_target_properties(pullback_c PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON) # for cuBLASLt, if PyTorch brings none

file(GLOB_RECURSE sources CONFIGURE_DEPENDS pullback/*.py pullback/*.pyi pullback/py.typed)
file(GLOB op_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/pullback/ops/*.h)
set(functions ${stage}/pullback/torch/_ops.py)
add_custom_command(OUTPUT ${functions}
                   COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/pullback ${stage}/pullback
                   COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${stage}:${CMAKE_CURRENT_SOURCE_DIR}
                           ${Python_EXECUTABLE} -B -m write_ops ${functions} ${op_headers}
                   DEPENDS pullback_native pullback_c write_ops.py ${sources} ${op_headers}
                   COMMENT "Writing the ops' Python functions" VERBATIM)
add_custom_target(pullback_python ALL DEPENDS ${functions})

install(TARGETS pullback_native pullback_c LIBRARY DESTINATION pullback COMPONENT python EXCLUDE_FROM_ALL NAMELINK_SKIP)
install(DIRECTORY ${stage}/pullback DESTINATION . COMPONENT python EXCLUDE_FROM_ALL
        PATTERN *.so EXCLUDE PATTERN __pycache__ EXCLUDE)
