# The frame of a program, with ops, check, replay and bench for any registry. It needs nothing of lm/.
file(GLOB cli_sources CONFIGURE_DEPENDS pullback/cli/*.cpp)
add_library(pullback_cli ${cli_sources})
add_library(pullback::cli ALIAS pullback_cli)
target_include_directories(pullback_cli PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(pullback_cli PUBLIC pullback::pullback
                      PRIVATE "$<BUILD_INTERFACE:pullback_deps::cli11;pullback_deps::json;pullback_deps::fmt>")
# Parsing and printing take no time worth a longer build.
target_compile_options(pullback_cli PRIVATE -Og)

file(GLOB program_sources CONFIGURE_DEPENDS *.cpp)
add_executable(pullback_program ${program_sources})
set_target_properties(pullback_program PROPERTIES OUTPUT_NAME pullback)
target_link_libraries(pullback_program PRIVATE pullback::cli)
target_compile_options(pullback_program PRIVATE -Og)
