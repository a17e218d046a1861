find_package(OpenCL QUIET)
if(NOT OpenCL_FOUND)
  set(notice "Skipping the OpenCL test: install ocl-icd-opencl-dev and pocl-opencl-icd")
  message(WARNING ${notice})
  add_test(NAME opencl COMMAND ${CMAKE_COMMAND} -E echo ${notice})
else()
  add_executable(opencl_test image_test.cc)
  target_link_libraries(opencl_test PRIVATE kiln_test_support OpenCL::OpenCL)
  target_precompile_headers(opencl_test REUSE_FROM kiln_test_support)
  add_test(NAME opencl COMMAND opencl_test)
endif()
set_tests_properties(opencl PROPERTIES
  SKIP_REGULAR_EXPRESSION "Skipping the OpenCL test"
  ENVIRONMENT POCL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/pocl-cache)
