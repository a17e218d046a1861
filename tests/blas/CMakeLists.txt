add_executable(blas_test blas_test.cc)
target_link_libraries(blas_test PRIVATE kiln_blas kiln::kiln GTest::gmock GTest::gtest_main)
target_compile_options(blas_test PRIVATE -O0)
add_test(NAME blas COMMAND blas_test --gtest_brief=1)

find_path(KILN_BLAS_TESTERS xblat3s PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/blas)
kiln_require(KILN_BLAS_TESTERS libblas-test)
add_test(NAME blas_reference
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/reference-test $<TARGET_FILE:kiln_blas> ${KILN_BLAS_TESTERS})
