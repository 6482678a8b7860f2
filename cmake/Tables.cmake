# The module that reads CSV, Parquet and Arrow files. It alone links Apache Arrow, and pullback::lm loads it when a
# table is read, so nothing else needs Arrow to build or to start.
set(PULLBACK_ARROW_DIR "" CACHE PATH "The folder of an installed pyarrow, in place of a download")

# Arrow's own wheel has its C++ headers and libraries. Nothing of Python is unpacked, so any version's wheel will do.
set(arrow_version 27.0.0)
set(arrow ${PULLBACK_ARROW_DIR})
if(NOT arrow)
  set(folder ${PROJECT_BINARY_DIR}/_deps/arrow-${arrow_version})
  set(arrow ${folder}/pyarrow)
  find_program(PULLBACK_PIP NAMES pip3 pip)
  if(PULLBACK_PIP AND NOT EXISTS ${folder}/unpacked AND NOT FETCHCONTENT_FULLY_DISCONNECTED)
    message(STATUS "Fetching Apache Arrow with pip")
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH # an isolated build hides pip with it
                            ${PULLBACK_PIP} download --quiet --retries=1 --no-deps --only-binary=:all:
                            --python-version=3.11 --platform=manylinux_2_28_${CMAKE_SYSTEM_PROCESSOR}
                            --dest=${folder} pyarrow==${arrow_version}
                    RESULT_VARIABLE failed)
    file(GLOB wheel ${folder}/*.whl)
    if(NOT failed AND wheel)
      file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder}
           PATTERNS pyarrow/include pyarrow/libarrow.so.* pyarrow/libparquet.so.* *.dist-info/licenses)
      file(REMOVE ${wheel})
      file(TOUCH ${folder}/unpacked)
    endif()
  endif()
endif()

file(GLOB arrow_libraries ${arrow}/libarrow.so.* ${arrow}/libparquet.so.*)
if(NOT arrow_libraries OR NOT EXISTS ${arrow}/include/parquet/arrow/reader.h)
  message(WARNING "Apache Arrow was not found, so CSV and Parquet files will be refused. Let pip download pyarrow "
                  "${arrow_version}, or name an installed one with PULLBACK_ARROW_DIR, and configure again.")
  return()
endif()

add_library(pullback_tables MODULE ${PROJECT_SOURCE_DIR}/src/pullback/lm/text/arrow/table_module.cpp)
target_compile_features(pullback_tables PRIVATE cxx_std_20)
target_compile_options(pullback_tables PRIVATE ${pullback_barely_optimised}) # the work is done inside Arrow
target_compile_options(pullback_tables PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=fuzzer-no-link>)
target_include_directories(pullback_tables PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(pullback_tables SYSTEM PRIVATE ${arrow}/include)
target_link_libraries(pullback_tables PRIVATE ${arrow_libraries})
set_target_properties(pullback_tables PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                      INSTALL_RPATH $ORIGIN)
foreach(program pullback_program pullback_fuzz)
  if(TARGET ${program})
    add_dependencies(${program} pullback_tables)
  endif()
endforeach()

if(PULLBACK_INSTALL)
  file(GLOB licences ${arrow}-*.dist-info/licenses/*)
  install(TARGETS pullback_tables LIBRARY DESTINATION lib/pullback)
  install(FILES ${arrow_libraries} DESTINATION lib/pullback)
  install(FILES ${licences} DESTINATION lib/pullback/arrow-licences)
endif()
