find_package(GTest CONFIG QUIET)
kiln_require(GTest_FOUND libgtest-dev)
find_path(KILN_GMOCK_INCLUDE_DIR gmock/gmock.h)
kiln_require(KILN_GMOCK_INCLUDE_DIR libgmock-dev)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=thread)  # TSan's operator new cannot be replaced.
  list(FILTER support_sources EXCLUDE REGEX counted_allocations)
endif()
add_library(kiln_test_support OBJECT ${support_sources})
target_link_libraries(kiln_test_support PUBLIC kiln kiln_check GTest::gmock GTest::gtest_main)
target_precompile_headers(kiln_test_support PRIVATE <gmock/gmock.h> <gtest/gtest.h>
                          <absl/status/statusor.h> <absl/strings/str_format.h>)
kiln_compile_by_folder(kiln_test_support)
# The code under test is in the library; optimising the tests only slows the build.
target_compile_options(kiln_test_support PUBLIC $<$<CONFIG:Release>:-Og>)

if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)  # Here optimising saves more time than it takes.
  # Unrolling the portable kernels with all their checks would take minutes.
  target_compile_options(kiln PRIVATE "$<$<CONFIG:Sanitized>:-O1;-mllvm=-pragma-unroll-threshold=0>")
endif()

# One program per folder, because each pays for a link and, under Bochs, for a boot.
foreach(folder core jit storage ops release)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE kiln_test_support)
  target_precompile_headers(${folder}_test REUSE_FROM kiln_test_support)
  kiln_compile_by_folder(${folder}_test)
  add_test(NAME ${folder} COMMAND ${folder}_test --gtest_brief=1)
endforeach()
set_property(SOURCE release/stored_files_test.cc PROPERTY COMPILE_DEFINITIONS
             KILN_STORED_FILES="${CMAKE_CURRENT_SOURCE_DIR}/release/files")

# Too slow for ctest, so it is run by hand.
add_executable(activation_sweep ops/epilogue/activation_sweep.cc)
target_link_libraries(activation_sweep PRIVATE kiln)

add_test(NAME includes COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
                               -P ${CMAKE_CURRENT_SOURCE_DIR}/includes_test.cmake)

# A folder with a CMakeLists.txt of its own holds tests that need more than GoogleTest, such as
# Python or another library. A cross build has none of that.
if(NOT CMAKE_CROSSCOMPILING)
  file(GLOB folder_lists CONFIGURE_DEPENDS */CMakeLists.txt)
  if(NOT KILN_BUILD_CLI)
    list(REMOVE_ITEM folder_lists ${CMAKE_CURRENT_SOURCE_DIR}/cli/CMakeLists.txt)
  endif()
  foreach(folder_list IN LISTS folder_lists)
    cmake_path(GET folder_list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
  add_subdirectory(${PROJECT_SOURCE_DIR}/docs/examples examples)
endif()
