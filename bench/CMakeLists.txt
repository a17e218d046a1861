add_subdirectory(cli)

# kiln_bench is a target wherever bench/install-peers has run, and is built only when asked for.
set(KILN_PEERS_DIR ${PROJECT_SOURCE_DIR}/.deps/peers CACHE PATH "Prefix of OpenBLAS and oneDNN 3")
if(CMAKE_CROSSCOMPILING OR NOT EXISTS ${KILN_PEERS_DIR}/include/dnnl.hpp)
  return()
endif()
find_package(benchmark CONFIG QUIET)
if(NOT benchmark_FOUND)
  return()
endif()

file(GLOB bench_sources CONFIGURE_DEPENDS *.cc peers/*.cc)
add_executable(kiln_bench EXCLUDE_FROM_ALL ${bench_sources})
set_target_properties(kiln_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_source_files_properties(process.cc PROPERTIES COMPILE_OPTIONS -fopenmp)
target_include_directories(kiln_bench SYSTEM PRIVATE ${KILN_PEERS_DIR}/include)
# The peers need their own, newer C++ and OpenMP run-time libraries, which then serve everyone.
target_link_directories(kiln_bench PRIVATE ${KILN_PEERS_DIR}/lib)
target_link_libraries(kiln_bench PRIVATE kiln absl::flags absl::flags_parse benchmark::benchmark
                                         dnnl gomp openblas)
