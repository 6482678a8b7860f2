# The frame of a program, with ops, check, replay and bench for any registry. It needs nothing of lm/.
file(GLOB cli_sources CONFIGURE_DEPENDS pullback/cli/*.cpp)
pullback_add_library(pullback_cli cli ${cli_sources})
target_include_directories(pullback_cli PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(pullback_cli PUBLIC pullback::pullback
                      PRIVATE "$<BUILD_INTERFACE:pullback_deps::cli11;pullback_deps::json;pullback_deps::fmt>")
# Parsing and printing take no time worth a longer build.
target_compile_options(pullback_cli PRIVATE ${pullback_barely_optimised})
pullback_join_sources(pullback_cli 24 ${cli_sources})

if(NOT PULLBACK_PROGRAM)
  return()
endif()

# The text that `train` learns when it is given none: the project's own docs and sources.
set(text_patterns docs/*.md src/*.h src/*.cpp src/*.cuh src/*.cu tools/*.h tools/*.cpp)
list(TRANSFORM text_patterns PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB readme CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md)
file(GLOB_RECURSE text_files CONFIGURE_DEPENDS ${text_patterns})
set(text ${CMAKE_CURRENT_BINARY_DIR}/builtin_text.txt)
add_custom_command(OUTPUT ${text} COMMAND ${CMAKE_COMMAND} -E cat ${readme} ${text_files} > ${text}
                   DEPENDS ${readme} ${text_files} COMMENT "Gathering the built-in text" VERBATIM)
set_source_files_properties(builtin_text.cpp PROPERTIES OBJECT_DEPENDS ${text}
                            COMPILE_DEFINITIONS "PB_BUILTIN_TEXT=\"${text}\"")

file(GLOB program_sources CONFIGURE_DEPENDS *.cpp)
add_executable(pullback_program ${program_sources})
set_target_properties(pullback_program PROPERTIES OUTPUT_NAME pullback)
# As a step of the program alone, gathering would wait for the libraries, and so would the program's own files.
add_custom_target(pullback_builtin_text DEPENDS ${text})
add_dependencies(pullback_program pullback_builtin_text)
target_link_libraries(pullback_program PRIVATE pullback::cli pullback::lm pullback_deps::fmt)
target_compile_options(pullback_program PRIVATE ${pullback_barely_optimised})
list(FILTER program_sources EXCLUDE REGEX "/builtin_text\\.cpp$") # which is compiled again after any change
pullback_join_sources(pullback_program 24 ${program_sources})
