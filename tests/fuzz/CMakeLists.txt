# One program holds every target. It links only in the build that `./dev fuzz` configures.
if(NOT KILN_BUILD_CLI)
  return()
endif()
set(cli ${PROJECT_SOURCE_DIR}/bench/cli)
file(GLOB readers CONFIGURE_DEPENDS ${cli}/checkpoint/*.cc ${cli}/files/*.cc ${cli}/report/*.cc
     ${cli}/workload/workload.cc)
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(kiln_fuzz EXCLUDE_FROM_ALL ${sources} ${readers} ../support/guarded_buffer.cc)
target_include_directories(kiln_fuzz SYSTEM PRIVATE ${KILN_JSON_INCLUDE_DIR})
target_link_libraries(kiln_fuzz PRIVATE kiln_harness)
target_link_options(kiln_fuzz PRIVATE -fsanitize=fuzzer)
kiln_compile_by_folder(kiln_fuzz)
