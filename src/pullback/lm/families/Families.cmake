# Defines `families()` from the functions `describe_NAME` in this folder, so that no list of them is kept by hand.
file(GLOB family_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${family_sources})
set(declarations "")
set(entries "")
foreach(source IN LISTS family_sources)
  file(STRINGS ${source} lines REGEX "^Architecture describe_")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "describe_([A-Za-z0-9_]+)" function "${line}")
    string(APPEND declarations "Architecture ${function}(const JsonFields& config);\n")
    string(APPEND entries "      {\"${CMAKE_MATCH_1}\", ${function}},\n")
  endforeach()
endforeach()
file(CONFIGURE OUTPUT families.cpp @ONLY CONTENT [[
#include <pullback/lm/families/family.h>

namespace pb::lm {

@declarations@
const Families& families() {
  static const Families all{
@entries@  };
  return all;
}

}  // namespace pb::lm
]])
target_sources(pullback_lm PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/families.cpp)
