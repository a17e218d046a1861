add_executable(onnxruntime_test block_formats_test.cc compare_test.cc)
target_link_libraries(onnxruntime_test PRIVATE kiln_test_support)
target_precompile_headers(onnxruntime_test REUSE_FROM kiln_test_support)
kiln_compile_by_folder(onnxruntime_test)

set(KILN_ONNXRUNTIME_PYTHON ${PROJECT_SOURCE_DIR}/.deps/onnxruntime/bin/python
    CACHE FILEPATH "A Python that has gguf, onnx and onnxruntime")
if(EXISTS ${KILN_ONNXRUNTIME_PYTHON})
  add_test(NAME onnxruntime
           COMMAND ${KILN_ONNXRUNTIME_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/run_cases.py
                   $<TARGET_FILE:onnxruntime_test> --gtest_brief=1)
else()
  set(notice "Skipping the ONNX Runtime test: ./dev test installs what it needs")
  message(WARNING ${notice})
  add_test(NAME onnxruntime COMMAND ${CMAKE_COMMAND} -E echo ${notice})
  set_tests_properties(onnxruntime PROPERTIES SKIP_REGULAR_EXPRESSION ${notice})
endif()
