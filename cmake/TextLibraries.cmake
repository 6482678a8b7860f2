# PCRE2 and utf8proc, which only pullback::lm needs. Each comes from the system if it is there; otherwise a pinned
# download is compiled into pullback::lm itself, so that an installed copy needs nothing more.

# Links the system's copy to <target>, and sets <found>.
function(pullback_link_system_library target name header found)
  # The program takes archives, to be one file. A shared object may not, as they need not be position-independent.
  set(kind SHARED)
  set(names ${name})
  if(PULLBACK_PROGRAM AND NOT BUILD_SHARED_LIBS)
    set(kind STATIC)
    list(PREPEND names lib${name}.a)
  endif()
  find_path(PULLBACK_${name}_INCLUDE_DIR ${header})
  find_library(PULLBACK_${name}_${kind}_LIBRARY NAMES ${names})
  set(${found} OFF PARENT_SCOPE)
  if(PULLBACK_${name}_INCLUDE_DIR AND PULLBACK_${name}_${kind}_LIBRARY)
    set(${found} ON PARENT_SCOPE)
    target_include_directories(${target} SYSTEM PRIVATE ${PULLBACK_${name}_INCLUDE_DIR})
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:${PULLBACK_${name}_${kind}_LIBRARY}>)
    if(NOT BUILD_SHARED_LIBS)
      target_link_libraries(${target} INTERFACE $<INSTALL_INTERFACE:${name}>)
    endif()
  endif()
endfunction()

macro(pullback_download name url tag)
  enable_language(C)
  FetchContent_Declare(pullback_${name} GIT_REPOSITORY ${url} GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(pullback_${name})
endmacro()

pullback_link_system_library(pullback_lm pcre2-8 pcre2.h found)
if(NOT found)
  pullback_download(pcre2 https://github.com/PCRE2Project/pcre2.git pcre2-10.42)
  set(from ${pullback_pcre2_SOURCE_DIR}/src)
  set(to ${CMAKE_CURRENT_BINARY_DIR}/pcre2)
  configure_file(${from}/pcre2.h.generic ${to}/pcre2.h COPYONLY)
  configure_file(${from}/config.h.generic ${to}/config.h COPYONLY)
  configure_file(${from}/pcre2_chartables.c.dist ${to}/pcre2_chartables.c COPYONLY)
  file(GLOB c_sources ${from}/pcre2_*.c)
  # These are programs, or parts of other files.
  list(FILTER c_sources EXCLUDE REGEX
       "_(chartables|dftables|fuzzsupport|jit_match|jit_misc|jit_test|printint|ucptables)\\.c$")
  list(APPEND c_sources ${to}/pcre2_chartables.c)
  set_source_files_properties(${c_sources} PROPERTIES INCLUDE_DIRECTORIES ${from} COMPILE_OPTIONS -O2
                              COMPILE_DEFINITIONS "HAVE_CONFIG_H;PCRE2_CODE_UNIT_WIDTH=8;SUPPORT_UNICODE;SUPPORT_JIT")
  target_sources(pullback_lm PRIVATE ${c_sources})
  target_include_directories(pullback_lm SYSTEM BEFORE PRIVATE ${to})
endif()

pullback_link_system_library(pullback_lm utf8proc utf8proc.h found)
if(NOT found)
  pullback_download(utf8proc https://github.com/JuliaStrings/utf8proc.git v2.8.0)
  set_source_files_properties(${pullback_utf8proc_SOURCE_DIR}/utf8proc.c PROPERTIES COMPILE_OPTIONS -O2)
  target_sources(pullback_lm PRIVATE ${pullback_utf8proc_SOURCE_DIR}/utf8proc.c)
  target_include_directories(pullback_lm SYSTEM BEFORE PRIVATE ${pullback_utf8proc_SOURCE_DIR})
endif()
