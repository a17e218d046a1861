# Problems, timing and the machine's limits, for both programs.
file(GLOB_RECURSE harness_sources CONFIGURE_DEPENDS harness/*.cc)
add_library(kiln_harness STATIC EXCLUDE_FROM_ALL ${harness_sources})
# The JSON library is slow to optimise. Its diagnostics name the key that a damaged file has wrong.
set_source_files_properties(harness/files/saved_run.cc PROPERTIES COMPILE_OPTIONS -O0
                                                                  COMPILE_DEFINITIONS JSON_DIAGNOSTICS=1)
target_link_libraries(kiln_harness PUBLIC kiln kiln_check)
kiln_compile_by_folder(kiln_harness)

add_subdirectory(cli)
target_include_directories(kiln_harness SYSTEM PRIVATE ${KILN_JSON_INCLUDE_DIR})

add_executable(kiln_kernels EXCLUDE_FROM_ALL figures/kernels.cc)
set_target_properties(kiln_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(kiln_kernels PRIVATE kiln)

# Preloading this holds ONNX Runtime to AVX2.
add_library(kiln_cpuid_mask MODULE EXCLUDE_FROM_ALL suites/cpuid_mask.cc)
set_target_properties(kiln_cpuid_mask PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(kiln_cpuid_mask PRIVATE ${KILN_INCLUDE_DIR})
target_compile_definitions(kiln_cpuid_mask PRIVATE KILN_START_SECTION=".init_array")

# kiln_bench races the peers. It is a target wherever bench/install-peers has run.
set(peers ${PROJECT_SOURCE_DIR}/.deps/peers)
if(CMAKE_CROSSCOMPILING OR NOT EXISTS ${peers}/conda/include/dnnl.hpp)
  return()
endif()
find_package(benchmark CONFIG QUIET)
# ncnn is reached through the Python that bench/install-peers installed it for.
set(Python3_ROOT_DIR /usr)
find_package(Python3 QUIET COMPONENTS Development.Embed)
if(NOT benchmark_FOUND OR NOT Python3_FOUND)
  return()
endif()

file(GLOB bench_sources CONFIGURE_DEPENDS suites/*.cc peers/*.cc)
add_executable(kiln_bench EXCLUDE_FROM_ALL ${bench_sources})
kiln_compile_by_folder(kiln_bench)
set_target_properties(kiln_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(kiln_bench SYSTEM PRIVATE ${peers}/conda/include ${peers}/ggml/include
                                                     ${peers}/ggml-headers/include)
# The peers need their own, newer C++ and OpenMP run-time libraries, which then serve everyone.
# The order matters: conda has an older ONNX Runtime.
target_link_directories(kiln_bench PRIVATE ${peers}/onnxruntime/lib ${peers}/ggml/lib
                                           ${peers}/conda/lib)
target_link_libraries(kiln_bench PRIVATE
  kiln_harness absl::flags absl::flags_parse benchmark::benchmark Python3::Python
  dnnl gomp openblas xsmm ${CMAKE_DL_LIBS} XNNPACK pthreadpool ggml-cpu ggml-base :libonnxruntime.so.1)

target_compile_definitions(kiln_bench PRIVATE KILN_PEERS_DIRECTORY="${peers}"
                                              KILN_START_SECTION=".preinit_array"
                                              KILN_PEER_SOURCES="${CMAKE_CURRENT_SOURCE_DIR}/peers")
# These two don't know their own versions.
foreach(peer xnnpack gemmlowp)
  execute_process(COMMAND dpkg-query -W "-f=\${Version}" lib${peer}-dev OUTPUT_VARIABLE version
                  ERROR_QUIET)
  string(TOUPPER ${peer} name)
  target_compile_definitions(kiln_bench PRIVATE KILN_${name}_VERSION="${version}")
endforeach()
# gemmlowp is only headers, so its speed depends on these.
set_property(SOURCE peers/gemmlowp.cc PROPERTY COMPILE_OPTIONS
             -O3 $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-mavx2>)
