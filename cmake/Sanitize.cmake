# Keeps a build with sanitizers short. Most of its time would go on reading the same headers, so they are precompiled.
# The preset `sanitize` does not optimise, which the CPU's kernels could not bear.
set(common <pullback/core/op.h> <algorithm> <cmath> <filesystem> <map> <numeric> <set> <sstream> <unordered_map>)
set(json ${CMAKE_CURRENT_LIST_DIR}/precompiled_json.h)
set(headers_of_pullback_lm ${json})
set(headers_of_pullback_tests ${json} <pullback/pullback.h> <doctest/doctest.h>)
foreach(target pullback pullback_lm pullback_cli pullback_program pullback_tests)
  if(TARGET ${target})
    set(headers ${common} ${headers_of_${target}})
    list(TRANSFORM headers REPLACE ">" "$<ANGLE-R>")
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${headers}>")
  endif()
endforeach()
if(TARGET pullback_tests)
  set_source_files_properties(tests/main.cpp TARGET_DIRECTORY pullback_tests PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()

file(GLOB kernels CONFIGURE_DEPENDS src/pullback/backends/cpu/*.cpp)
set_source_files_properties(${kernels} TARGET_DIRECTORY pullback PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_property(SOURCE ${kernels} TARGET_DIRECTORY pullback APPEND PROPERTY COMPILE_OPTIONS -O1
             $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=fuzzer-no-link>)
