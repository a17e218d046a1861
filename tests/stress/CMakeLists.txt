# A program of its own, since it measures its process.
file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(stress_test ${sources})
target_link_libraries(stress_test PRIVATE kiln_test_support)
target_precompile_headers(stress_test REUSE_FROM kiln_test_support)
kiln_compile_by_folder(stress_test)
add_test(NAME stress COMMAND stress_test --gtest_brief=1)
set_tests_properties(stress PROPERTIES RUN_SERIAL ON)

add_executable(fork_in_first_call fork_in_first_call.cc)
target_link_libraries(fork_in_first_call PRIVATE kiln)
add_test(NAME fork_in_first_call COMMAND fork_in_first_call)

add_executable(process_life process_life.cc)
target_link_libraries(process_life PRIVATE kiln_blas kiln::kiln Threads::Threads)
add_test(NAME process_life COMMAND process_life)

add_executable(mocked_host mocked_host.cc)
target_link_libraries(mocked_host PRIVATE kiln_check GTest::gmock GTest::gtest_main)
target_compile_options(mocked_host PRIVATE -O0)
add_test(NAME mocked_host COMMAND mocked_host --gtest_brief=1)
