file(GLOB sources CONFIGURE_DEPENDS *.cpp jinja/*.cpp)
pullback_add_library(pullback_lm lm ${sources})
target_link_libraries(pullback_lm PUBLIC pullback::pullback
                      PRIVATE "$<BUILD_INTERFACE:pullback_deps::json;pullback_deps::fmt>" ${CMAKE_DL_LIBS})
include(${PROJECT_SOURCE_DIR}/cmake/TextLibraries.cmake)
# These only parse and print a few lines, and JSON's templates are slow to optimise.
set_source_files_properties(checkpoint.cpp json_fields.cpp run_log.cpp run_settings.cpp loss_curve.cpp
                            PROPERTIES COMPILE_OPTIONS "${pullback_barely_optimised}")
set_source_files_properties(tokenizer_file.cpp finetuning_inputs.cpp json_text.cpp rows.cpp tables.cpp # they read large files
                            PROPERTIES COMPILE_OPTIONS "${pullback_lightly_optimised}")
set_source_files_properties(chat.cpp chat_template.cpp jinja/filters.cpp jinja/json.cpp jinja/lexer.cpp jinja/parser.cpp
                            message_parts.cpp records.cpp record_parser.cpp columns.cpp data_files.cpp form_tally.cpp
                            released_data.cpp run_data.cpp PROPERTIES COMPILE_OPTIONS "${pullback_barely_optimised}")
