set(PB_WITH_CUDA ${PULLBACK_CUDA})
configure_file(${PROJECT_SOURCE_DIR}/cmake/config.h.in include/pullback/config.h)

file(GLOB sources CONFIGURE_DEPENDS pullback/core/*.cpp pullback/autograd/*.cpp pullback/ops/*.cpp
     pullback/backends/cpu/*.cpp pullback/io/*.cpp pullback/check/*.cpp pullback/nn/*.cpp)
add_library(pullback ${sources})
add_library(pullback::pullback ALIAS pullback)
target_compile_features(pullback PUBLIC cxx_std_20)
target_include_directories(pullback PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                                           $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/include>)
target_link_libraries(pullback PRIVATE OpenMP::OpenMP_CXX Threads::Threads
                      "$<BUILD_INTERFACE:pullback_deps::eigen;pullback_deps::json;pullback_deps::fmt>")

file(GLOB op_headers CONFIGURE_DEPENDS pullback/ops/*.h)
list(TRANSFORM op_headers REPLACE "^.*/(.*)$" "#include <pullback/ops/\\1>" OUTPUT_VARIABLE op_includes)
list(JOIN op_includes "\n" op_includes)
file(CONFIGURE OUTPUT include/pullback/ops.h CONTENT "// Every built-in op.\n#pragma once\n\n${op_includes}\n")
pullback_register_ops(pullback FUNCTION pb::add_builtin_ops HEADERS pullback/autograd/stop_gradient.h ${op_headers})

if(PULLBACK_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS pullback/backends/cuda/*.cu pullback/backends/cuda/*.cpp)
  target_sources(pullback PRIVATE ${cuda_sources})
  target_link_libraries(pullback PRIVATE CUDA::cudart_static CUDA::cublasLt)
else()
  target_sources(pullback PRIVATE pullback/backends/no_cuda.cpp)
endif()

add_subdirectory(pullback/lm)
