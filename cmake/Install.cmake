# The install rules, the package that find_package reads, and the archive.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(libraries pullback pullback_cli)
set(folders core autograd ops io check nn)
if(PULLBACK_LM)
  list(APPEND libraries pullback_lm)
  list(APPEND folders lm)
endif()

if(PULLBACK_C_API)
  list(APPEND libraries pullback_c pullback_c_core)
  install(DIRECTORY bindings/c/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  # In a folder of its own, where only those who link pullback::dlpack find it.
  install(FILES ${pullback_dlpack_dir}/dlpack/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/pullback-dlpack/dlpack)
  install(TARGETS pullback_dlpack EXPORT pullback INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/pullback-dlpack)
endif()

list(TRANSFORM folders PREPEND src/pullback/)
set(include_dir ${CMAKE_INSTALL_INCLUDEDIR}/pullback)
install(DIRECTORY ${folders} DESTINATION ${include_dir} FILES_MATCHING PATTERN *.h
        REGEX "/core/(capability|capture)\\.h$" EXCLUDE
        REGEX "/autograd/(gradient_sum|invocation|kernel_run|nvtx_range|recording|signature)\\.h$" EXCLUDE
        REGEX "/ops/detail$" EXCLUDE
        REGEX "/check/(coverage|differences|exact_call|execute|guard|judge|reruns|trial)\\.h$" EXCLUDE
        REGEX "/nn/launcher\\.h$" EXCLUDE
        REGEX "/lm/[a-z]+/(bpe_tokenizer|merges|nfc|pattern|settled_tokens|unicode)\\.h$" EXCLUDE
        REGEX "/lm/[a-z]+/(json_text|message_parts|naming|nsa_cache|other_weights)\\.h$" EXCLUDE
        REGEX "/lm/[a-z]+/(adapter_config|lora_settings|small_files|untrained_rows)\\.h$" EXCLUDE
        REGEX "/lm/[a-z]+/(chat_passages|chat_turn|spelt_chat|tagged_message)\\.h$" EXCLUDE
        REGEX "/lm/[a-z]+/(divergence|host_memory|overlap|save_policy|saver)\\.h$" EXCLUDE
        REGEX "/lm/[a-z]+/(arrow|(columns|data_files|form_tally|input_file|record_parser|rows|run_data|tables)\\.h)$" EXCLUDE
        REGEX "/lm/(chat/jinja|text/(json|strings)\\.h)$" EXCLUDE)
install(FILES src/pullback/pullback.h ${PROJECT_BINARY_DIR}/src/include/pullback/config.h
              ${PROJECT_BINARY_DIR}/src/include/pullback/ops.h DESTINATION ${include_dir})
function(pullback_install_headers root folder)
  list(TRANSFORM ARGN PREPEND ${root}/pullback/${folder}/ OUTPUT_VARIABLE files)
  install(FILES ${files} DESTINATION ${include_dir}/${folder})
endfunction()
pullback_install_headers(tools cli command.h ops_program.h program.h)
pullback_install_headers(src backends/cpu map.h parallel.h)
if(PULLBACK_CUDA)
  pullback_install_headers(src backends/cuda fast_math.cuh gemm.h launch.cuh map.cuh pack.cuh reduce.cuh runtime.h)
endif()

# A static library needs the OpenMP runtime of the compiler that built it, whichever compiler links it.
if(NOT BUILD_SHARED_LIBS)
  set(openmp ${OpenMP_CXX_LIBRARIES})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(openmp gomp)
  endif()
  target_link_libraries(pullback INTERFACE "$<INSTALL_INTERFACE:${openmp};-pthread>")
endif()

# Our own libraries are found relative to the file that needs them, and CUDA's where they were linked from.
set_property(TARGET ${libraries} APPEND PROPERTY INSTALL_RPATH $ORIGIN)
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${libraries} EXPORT pullback INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(PULLBACK_PROGRAM)
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET pullback_program APPEND PROPERTY INSTALL_RPATH $ORIGIN/${to_libraries})
  set_target_properties(pullback_program PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS pullback_program)
endif()
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/pullback)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/pullback)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/pullback)
set(generated ${PROJECT_BINARY_DIR}/cmake)
configure_file(cmake/pullbackConfig.cmake.in ${generated}/pullbackConfig.cmake @ONLY)
write_basic_package_version_file(${generated}/pullbackConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT pullback NAMESPACE pullback:: FILE pullbackTargets.cmake DESTINATION ${package_dir})
install(FILES ${generated}/pullbackConfig.cmake ${generated}/pullbackConfigVersion.cmake cmake/PullbackOps.cmake
              cmake/PullbackFindOps.cmake DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  string(TOLOWER pullback-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR} CPACK_PACKAGE_FILE_NAME)
  if(PULLBACK_CUDA)
    string(APPEND CPACK_PACKAGE_FILE_NAME -cuda${CUDAToolkit_VERSION_MAJOR})
  endif()
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
