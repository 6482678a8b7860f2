# The compilers, their floors, and the flags of the project's own targets.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "pullback needs GCC 12 or later; this is GCC ${CMAKE_CXX_COMPILER_VERSION}")
endif()

if(PULLBACK_CUDA)
  if(NOT PROJECT_IS_TOP_LEVEL)
    pullback_drop_old_architectures(CMAKE_CUDA_ARCHITECTURES) # a parent that enables CUDA gets an old one by default
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80) # machine code for sm_8x, and PTX for every later card
  endif()
  foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
    if(architecture MATCHES "^([0-9]+)" AND CMAKE_MATCH_1 LESS 80)
      message(FATAL_ERROR "pullback needs sm_80 or later; CMAKE_CUDA_ARCHITECTURES has ${architecture}")
    endif()
  endforeach()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
    message(FATAL_ERROR "pullback needs CUDA 12.4 or later; this is CUDA ${CMAKE_CUDA_COMPILER_VERSION}")
  endif()
  find_package(CUDAToolkit REQUIRED)
endif()

# What a parent project chooses for itself, or leaves unchosen, must not cripple the library.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  string(PREPEND CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS_RELEASE} ")
  string(PREPEND CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS_RELEASE} ")
endif()
foreach(preset CMAKE_CXX_VISIBILITY_PRESET CMAKE_CUDA_VISIBILITY_PRESET)
  unset(${preset})
  if(${preset}) # from the cache
    set(${preset} default)
  endif()
endforeach()
set(CMAKE_UNITY_BUILD OFF)
set(CMAKE_CUDA_SEPARABLE_COMPILATION OFF)
# Hopper's files compile for one architecture alone.
string(REGEX REPLACE "(^| )(-arch|--gpu-architecture|-gencode|--generate-code|-code|--gpu-code)[ =][^ ]+" ""
       CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")

set(pullback_cxx_flags -Wall -Wextra -Wno-missing-field-initializers -fno-math-errno -fno-semantic-interposition)
pullback_nvcc_flags(pullback_cuda_flags)
if(PULLBACK_NATIVE)
  list(APPEND pullback_cxx_flags -march=native)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND pullback_cxx_flags -march=x86-64-v3)
endif()
if(PULLBACK_WERROR)
  list(APPEND pullback_cxx_flags -Werror)
  list(APPEND pullback_cuda_flags -Werror=all-warnings -Xptxas=-warn-spills)
endif()
if(PULLBACK_SANITIZE)
  list(APPEND pullback_cxx_flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${pullback_cxx_flags}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:${pullback_cuda_flags}>")
