# ./dev test-llama builds and runs these. They need llama.cpp's libraries, so ctest leaves them out.
if(NOT TARGET kiln_ggml)
  return()
endif()
set(llama ${PROJECT_SOURCE_DIR}/.deps/llama)

add_executable(llama_test EXCLUDE_FROM_ALL attention_test.cc available_memory_test.cc graph_test.cc
               ${PROJECT_SOURCE_DIR}/ops/frontends/llama/available_memory.cc)
target_compile_options(llama_test PRIVATE -O0)
target_include_directories(llama_test SYSTEM PRIVATE ${llama}/include)
target_link_directories(llama_test PRIVATE ${llama}/lib)
target_link_libraries(llama_test PRIVATE kiln::kiln GTest::gmock GTest::gtest_main -lggml -lggml-base
                                         -lggml-cpu)

add_library(scarce_memory MODULE EXCLUDE_FROM_ALL scarce_memory.cc)
target_link_libraries(scarce_memory PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(llama_test ggml-kiln scarce_memory)
