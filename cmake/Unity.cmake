# Unity builds. Most of a file's compile time goes on headers and templates that its neighbours have too.

# pullback_join_sources(<target> <most files in a unit> <source>...)
#
# Compiles these sources of the target in units of one folder and the same COMPILE_OPTIONS, so a file-local name must be
# unique within its folder. CMake's own UNITY_BUILD would leave out every file that has options.
function(pullback_join_sources target most)
  if(NOT PULLBACK_UNITY)
    return()
  endif()
  set(stems "")
  foreach(source IN LISTS ARGN)
    # By its path below src/ or tools/, so that a compiler cache sees the same unit in every checkout.
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX MATCH "/(.*)" name ${name})
    set(name ${CMAKE_MATCH_1})
    get_property(options SOURCE ${source} PROPERTY COMPILE_OPTIONS)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    string(MAKE_C_IDENTIFIER "${folder}${options}" stem)
    list(APPEND stems ${stem})
    list(APPEND lines_${stem} "#include <${name}>\n")
    set(options_${stem} ${options})
  endforeach()
  set_source_files_properties(${ARGN} PROPERTIES HEADER_FILE_ONLY ON)

  list(REMOVE_DUPLICATES stems)
  foreach(stem IN LISTS stems)
    list(LENGTH lines_${stem} count)
    math(EXPR last "${count} - 1")
    foreach(first RANGE 0 ${last} ${most})
      list(SUBLIST lines_${stem} ${first} ${most} lines)
      list(JOIN lines "" lines)
      set(unit ${CMAKE_CURRENT_BINARY_DIR}/unity/${stem}_${first}.cpp)
      file(CONFIGURE OUTPUT ${unit} CONTENT "${lines}")
      target_sources(${target} PRIVATE ${unit})
      # GCC takes an included file for a header, where a member of a file-local type would be a mistake.
      set_property(SOURCE ${unit} PROPERTY COMPILE_OPTIONS ${options_${stem}}
                   $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
    endforeach()
  endforeach()
endfunction()
