file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
file(GLOB fixtures package/*.cpp) # a project of its own, which .ci/package builds
file(GLOB fuzzer_sources fuzz/main.cpp fuzz/mutate.cpp)
list(REMOVE_ITEM sources ${fixtures} ${fuzzer_sources})
file(GLOB c_api_sources CONFIGURE_DEPENDS bindings/c_*.cpp)
if(NOT PULLBACK_C_API)
  list(REMOVE_ITEM sources ${c_api_sources})
endif()
add_executable(pullback_tests ${sources})
target_include_directories(pullback_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(pullback_tests PRIVATE pullback::pullback $<TARGET_NAME_IF_EXISTS:pullback::lm>
                      pullback_deps::doctest pullback_deps::json Threads::Threads
                      $<TARGET_NAME_IF_EXISTS:pullback::cuda_runtime>)
# Tests only call the library, so they are compiled for a short build.
target_compile_options(pullback_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
add_dependencies(pullback_tests pullback_program) # the tests of the commands run it
add_test(NAME pullback_tests COMMAND pullback_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
if(PULLBACK_CUDA)
  file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS *.cu)
  list(FILTER hopper_sources EXCLUDE REGEX "/pointwise_ops\\.cu$") # a user's kernels, for any card
  pullback_add_hopper_sources(pullback_tests ${hopper_sources})
  target_sources(pullback_tests PRIVATE backends/kit_test_tiled.cu backends/product_test_tiled.cu ops/pointwise_ops.cu)
endif()
if(PULLBACK_C_API)
  # The API's own objects, in place of the shared library, so that the suite stays one file and can add toy ops.
  target_link_libraries(pullback_tests PRIVATE $<LINK_ONLY:pullback::c_core>)
  set_source_files_properties(${c_api_sources} PROPERTIES
                              INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/bindings/c/include;${pullback_dlpack_dir}")
endif()
get_source_file_property(mpi ${PROJECT_SOURCE_DIR}/src/pullback/backends/cpu/mpi.cpp TARGET_DIRECTORY pullback
                         COMPILE_DEFINITIONS)
set_source_files_properties(nn/communicator_test.cpp tools/parallel_test.cpp
                            PROPERTIES COMPILE_DEFINITIONS PB_TESTS_WITH_MPI=$<IF:$<BOOL:${mpi}>,true,false>)
if(PULLBACK_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_executable(pullback_fuzz ${fuzzer_sources} fuzz/readers.cpp)
  target_include_directories(pullback_fuzz PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(pullback_fuzz PRIVATE pullback::lm pullback_deps::json)
  target_link_options(pullback_fuzz PRIVATE -fsanitize=fuzzer)
endif()
