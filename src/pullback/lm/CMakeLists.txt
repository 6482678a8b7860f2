file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /text/arrow/)
pullback_add_library(pullback_lm lm ${sources})
target_link_libraries(pullback_lm PUBLIC pullback::pullback
                      PRIVATE "$<BUILD_INTERFACE:pullback_deps::json;pullback_deps::fmt>" ${CMAKE_DL_LIBS})
include(${PROJECT_SOURCE_DIR}/cmake/TextLibraries.cmake)
include(families/Families.cmake)
# These only parse and print a few lines, and JSON's templates are slow to optimise.
set_source_files_properties(text/columns.cpp text/data_files.cpp text/json_fields.cpp chat/chat.cpp
                            chat/chat_template.cpp chat/form_tally.cpp chat/message_parts.cpp chat/record_parser.cpp
                            chat/records.cpp chat/jinja/filters.cpp chat/jinja/lexer.cpp chat/jinja/parser.cpp
                            model/description_json.cpp run/loss_curve.cpp run/released_data.cpp run/run_data.cpp
                            run/run_log.cpp run/run_settings.cpp
                            PROPERTIES COMPILE_OPTIONS "${pullback_barely_optimised}")
# These read large files.
set_source_files_properties(text/json.cpp text/rows.cpp text/tables.cpp tokenizer/tokenizer_file.cpp
                            run/finetuning_inputs.cpp PROPERTIES COMPILE_OPTIONS "${pullback_lightly_optimised}")
pullback_join_sources(pullback_lm 24 ${sources})
