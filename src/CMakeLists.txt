set(PB_WITH_CUDA ${PULLBACK_CUDA})
configure_file(${PROJECT_SOURCE_DIR}/cmake/config.h.in include/pullback/config.h)

file(GLOB sources CONFIGURE_DEPENDS pullback/core/*.cpp pullback/autograd/*.cpp pullback/ops/*.cpp
     pullback/backends/cpu/*.cpp pullback/io/*.cpp pullback/check/*.cpp pullback/nn/*.cpp)
pullback_add_library(pullback pullback ${sources})
target_compile_features(pullback PUBLIC cxx_std_20)
target_include_directories(pullback PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                                           $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/include>)
target_link_libraries(pullback PRIVATE "$<BUILD_INTERFACE:OpenMP::OpenMP_CXX;Threads::Threads>"
                      "$<BUILD_INTERFACE:pullback_deps::eigen;pullback_deps::json;pullback_deps::fmt>")
if(PULLBACK_SANITIZE)
  target_link_options(pullback INTERFACE -fsanitize=address,undefined)
endif()

# Samples, the checker's bookkeeping and messages are long, and take no time.
file(GLOB small_sources CONFIGURE_DEPENDS pullback/ops/*_samples.cpp pullback/check/*.cpp pullback/io/print*.cpp
     pullback/io/file.cpp)
list(FILTER small_sources EXCLUDE REGEX "/check/(differences|draw|guard|judge|reruns)\\.cpp$")
# Neither do the registry, the modules, nor the host's share of any but the lightest ops.
file(GLOB host_sources CONFIGURE_DEPENDS pullback/ops/*.cpp pullback/nn/*.cpp pullback/backends/cuda/*/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/device/|/ops/(arithmetic|copy|pointwise|reduce|unary|view)\\.cpp$")
list(APPEND small_sources ${host_sources} ${CMAKE_CURRENT_BINARY_DIR}/generated/pb__add_builtin_ops.cpp)
set_source_files_properties(${small_sources} PROPERTIES COMPILE_OPTIONS "${pullback_optimised_for_size}")

# So that a change to an op rebuilds in seconds, ops and their kernels make small units, and the longest stay alone.
list(FILTER sources EXCLUDE REGEX "(/cpu/(attention|block_math|conv|elementwise|gemm|kda|mpi|nsa|ttt)|_samples)\\.cpp$")
set(op_sources ${sources})
list(FILTER op_sources INCLUDE REGEX "/(ops|cpu)/[^/]*$")
list(REMOVE_ITEM sources ${op_sources})
pullback_join_sources(pullback 6 ${op_sources})
pullback_join_sources(pullback 24 ${sources})

# Only the header is used: MPI and NCCL are loaded when a launcher starts the program.
target_link_libraries(pullback PRIVATE ${CMAKE_DL_LIBS})
if(PULLBACK_MPI)
  find_package(MPI 3 COMPONENTS CXX)
endif()
if(PULLBACK_MPI AND MPI_CXX_FOUND)
  string(REGEX MATCH "([^;]*)/libmpi(ch)?\\.so" library "${MPI_CXX_LIBRARIES}")
  set(folder "${CMAKE_MATCH_1}")
  list(TRANSFORM MPI_CXX_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE includes)
  set_source_files_properties(pullback/backends/cpu/mpi.cpp PROPERTIES COMPILE_OPTIONS "${includes}"
                              COMPILE_DEFINITIONS "PB_MPI_FOLDER=\"${folder}\"")
endif()

file(GLOB op_headers CONFIGURE_DEPENDS pullback/ops/*.h)
list(TRANSFORM op_headers REPLACE "^.*/(.*)$" "#include <pullback/ops/\\1>" OUTPUT_VARIABLE op_includes)
list(JOIN op_includes "\n" op_includes)
file(CONFIGURE OUTPUT include/pullback/ops.h CONTENT "// Every built-in op.\n#pragma once\n\n${op_includes}\n")
list(PREPEND op_headers ${CMAKE_CURRENT_SOURCE_DIR}/pullback/autograd/stop_gradient.h)
pullback_find_ops(ops ${op_headers})
foreach(table unary arithmetic) # each row of their tables is an op too
  file(READ pullback/ops/${table}.h code)
  string(REGEX MATCHALL "\n  X\\([A-Za-z0-9]+" rows "${code}")
  list(TRANSFORM rows REPLACE "\n  X\\(" "pb::ops::")
  list(APPEND ops ${rows})
endforeach()
pullback_register_ops(pullback pb::add_builtin_ops "${op_headers}" "${ops}")

if(PULLBACK_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS pullback/backends/cuda/*.cu pullback/backends/cuda/*.cpp)
  file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS pullback/backends/cuda/*_sm90.cu)
  list(REMOVE_ITEM cuda_sources ${hopper_sources})
  target_sources(pullback PRIVATE ${cuda_sources})
  file(GLOB_RECURSE tiled_sources CONFIGURE_DEPENDS pullback/backends/cuda/*_tiled.cu) # compiled for both paths
  pullback_add_hopper_sources(pullback ${hopper_sources} ${tiled_sources})
  # LoRA's kernels overlap only in code for sm_90 or later (kit/overlap.cuh), which saves 7% of a short step.
  file(GLOB overlapping_sources CONFIGURE_DEPENDS pullback/backends/cuda/gemm/*.cu)
  list(FILTER overlapping_sources EXCLUDE REGEX "(_tiled|/nf4)\\.cu$")
  set_source_files_properties(${overlapping_sources} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90,code=sm_90)
  # A user's kernels must be known to the same copy of the CUDA runtime as ours. The installed package defines this
  # target again, from what it finds on the user's machine.
  add_library(pullback::cuda_runtime INTERFACE IMPORTED GLOBAL)
  if(BUILD_SHARED_LIBS)
    target_link_libraries(pullback::cuda_runtime INTERFACE CUDA::cudart CUDA::cublasLt)
  else()
    target_link_libraries(pullback::cuda_runtime INTERFACE CUDA::cudart_static CUDA::cublasLt)
  endif()
  target_link_libraries(pullback PRIVATE pullback::cuda_runtime)
  set_target_properties(pullback PROPERTIES CUDA_RUNTIME_LIBRARY None PULLBACK_CUDA_MAJOR ${CUDAToolkit_VERSION_MAJOR}
                        PULLBACK_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
                        EXPORT_PROPERTIES "PULLBACK_CUDA_MAJOR;PULLBACK_CUDA_ARCHITECTURES")
else()
  target_sources(pullback PRIVATE pullback/backends/no_cuda.cpp)
endif()

if(PULLBACK_LM)
  add_subdirectory(pullback/lm)
endif()
