include(${PROJECT_SOURCE_DIR}/cmake/DLPack.cmake)
pullback_find_dlpack()
set(pullback_dlpack_dir ${pullback_dlpack_dir} PARENT_SCOPE)
add_library(pullback_dlpack INTERFACE)
add_library(pullback::dlpack ALIAS pullback_dlpack)
set_target_properties(pullback_dlpack PROPERTIES EXPORT_NAME dlpack)
target_include_directories(pullback_dlpack SYSTEM INTERFACE $<BUILD_INTERFACE:${pullback_dlpack_dir}>)

# All but the list of ops, which each library that is made from it supplies.
pullback_add_library(pullback_c_core c_core STATIC api.cpp call.cpp describe.cpp exchange.cpp higher.cpp saved.cpp)
target_include_directories(pullback_c_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(pullback_c_core PRIVATE pullback::pullback "$<BUILD_INTERFACE:pullback::dlpack;pullback_deps::json>")
set_source_files_properties(api.cpp PROPERTIES COMPILE_DEFINITIONS PB_RELEASE="${PROJECT_VERSION}")

pullback_add_c_library(pullback_c)
add_library(pullback::c ALIAS pullback_c)
set_target_properties(pullback_c PROPERTIES EXPORT_NAME c SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
