if(NOT KILN_BUILD_CLI)
  return()
endif()
set(KILN_GGUF_PYTHON ${PROJECT_SOURCE_DIR}/.deps/onnxruntime/bin/python
    CACHE FILEPATH "A Python that has the gguf package")
if(EXISTS ${KILN_GGUF_PYTHON})
  add_test(NAME gguf COMMAND ${KILN_GGUF_PYTHON} -B -m unittest gguf_files_test
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(gguf PROPERTIES ENVIRONMENT
    "KILN_PROGRAM=$<TARGET_FILE:kiln_cli>;PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli")
else()
  set(notice "Skipping the GGUF test: ./dev test installs what it needs")
  message(WARNING ${notice})
  add_test(NAME gguf COMMAND ${CMAKE_COMMAND} -E echo ${notice})
  set_tests_properties(gguf PROPERTIES SKIP_REGULAR_EXPRESSION ${notice})
endif()
