add_executable(blas_test blas_test.cc)
target_link_libraries(blas_test PRIVATE kiln_blas kiln::kiln GTest::gmock GTest::gtest_main)
target_compile_options(blas_test PRIVATE -O0)
add_test(NAME blas COMMAND blas_test --gtest_brief=1)

find_path(KILN_BLAS_TESTERS xblat3s PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/blas)
kiln_require(KILN_BLAS_TESTERS libblas-test)
add_test(NAME blas_reference
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/reference-test $<TARGET_FILE:kiln_blas> ${KILN_BLAS_TESTERS})

# Two modules, each with a BLAS of its own, whose calls Kiln must not mix up.
foreach(mark 41 42)
  add_library(other_blas_${mark} SHARED other_blas.cc)
  target_include_directories(other_blas_${mark} PUBLIC ${KILN_INCLUDE_DIR})
  target_compile_definitions(other_blas_${mark} PUBLIC MARK=${mark})
  target_compile_options(other_blas_${mark} PUBLIC -O0)  # Or clang would inline xerbla_.
  add_library(blas_module_${mark} MODULE module.cc)
  target_link_libraries(blas_module_${mark} PRIVATE other_blas_${mark})
endforeach()
add_executable(load_modules load_modules.cc)
target_link_libraries(load_modules PRIVATE ${CMAKE_DL_LIBS})
foreach(kiln working misconfigured exhausted)
  foreach(scope local global)
    add_test(NAME blas_preloaded_${scope}_${kiln}
             COMMAND env LD_PRELOAD=$<TARGET_FILE:kiln_blas>
                     KILN_THREADS=$<IF:$<STREQUAL:${kiln},misconfigured>,many,1>
                     $<TARGET_FILE:load_modules> ${scope} ${kiln} $<TARGET_FILE:blas_module_41>
                     $<TARGET_FILE:blas_module_$<IF:$<STREQUAL:${scope},local>,42,41>>)
  endforeach()
endforeach()
