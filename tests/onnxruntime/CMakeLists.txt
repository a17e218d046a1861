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

if(TARGET kiln_onnxruntime)
  find_library(KILN_ONNXRUNTIME_LIBRARY onnxruntime DOC "ONNX Runtime, for the C++ example"
               HINTS ${KILN_ONNXRUNTIME_INCLUDE_DIR} PATH_SUFFIXES ../../../../lib ../../lib ../lib)
endif()
if(TARGET kiln_onnxruntime AND KILN_ONNXRUNTIME_LIBRARY)
  add_executable(onnxruntime_session ${PROJECT_SOURCE_DIR}/docs/examples/onnxruntime_session.cc)
  target_include_directories(onnxruntime_session SYSTEM PRIVATE ${KILN_ONNXRUNTIME_INCLUDE_DIR})
  target_compile_options(onnxruntime_session PRIVATE -O0)
  target_link_libraries(onnxruntime_session PRIVATE ${KILN_ONNXRUNTIME_LIBRARY})
  # Its C++ library may be newer than the compiler's.
  target_link_options(onnxruntime_session PRIVATE LINKER:--allow-shlib-undefined)
  set(example KILN_ONNXRUNTIME_EXAMPLE=$<TARGET_FILE:onnxruntime_session>)
endif()

if(NOT (TARGET kiln_onnxruntime AND KILN_BUILD_PYTHON AND EXISTS ${KILN_ONNXRUNTIME_PYTHON}))
  set(notice "SKIPPED: the provider for ONNX Runtime. ./dev test installs what it needs.")
  add_test(NAME provider COMMAND ${CMAKE_COMMAND} -E echo ${notice})
  set_tests_properties(provider PROPERTIES SKIP_REGULAR_EXPRESSION ${notice})
  return()
endif()
file(GLOB scripts CONFIGURE_DEPENDS provider/*_test.py)
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM module)
  string(REGEX REPLACE "(.*)_test" "provider_\\1" name ${module})
  add_test(NAME ${name} COMMAND ${KILN_ONNXRUNTIME_PYTHON} -B -m unittest ${module}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/provider)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;${example}")
endforeach()
