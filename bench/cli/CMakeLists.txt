# Both libraries are only headers, so the host's copies serve a cross build too.
find_path(KILN_CLI11_INCLUDE_DIR CLI/App.hpp PATHS /usr/include CMAKE_FIND_ROOT_PATH_BOTH)
kiln_require(KILN_CLI11_INCLUDE_DIR libcli11-dev)
find_path(KILN_JSON_INCLUDE_DIR nlohmann/json.hpp PATHS /usr/include CMAKE_FIND_ROOT_PATH_BOTH)
kiln_require(KILN_JSON_INCLUDE_DIR nlohmann-json3-dev)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.cc)
add_executable(kiln_cli ${cli_sources})
set_target_properties(kiln_cli PROPERTIES OUTPUT_NAME kiln
                                          RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(kiln_cli SYSTEM PRIVATE ${KILN_CLI11_INCLUDE_DIR} ${KILN_JSON_INCLUDE_DIR})
target_link_libraries(kiln_cli PRIVATE kiln_harness)
kiln_compile_by_folder(kiln_cli)
if(KILN_INSTALL)
  install(TARGETS kiln_cli)
endif()
# Optimising the argument parser would double the time that it takes to compile, for nothing.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
