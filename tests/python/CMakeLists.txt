if(NOT KILN_BUILD_PYTHON)
  set(notice "SKIPPED: the Python package is not built. ./dev test builds it.")
  add_test(NAME python COMMAND ${CMAKE_COMMAND} -E echo ${notice})
  set_tests_properties(python PROPERTIES SKIP_REGULAR_EXPRESSION ${notice})
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
set(unittest -B -m unittest discover --pattern *_test.py --start-directory)
add_test(NAME python COMMAND ${Python_EXECUTABLE} ${unittest} ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME example_quantise
         COMMAND ${Python_EXECUTABLE} -B ${PROJECT_SOURCE_DIR}/docs/examples/quantise.py)
add_test(NAME git_url COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/git-url-test ${Python_EXECUTABLE}
                              ${PROJECT_BINARY_DIR})

set(KILN_TORCH_PYTHON ${PROJECT_SOURCE_DIR}/.deps/torch/bin/python
    CACHE FILEPATH "A Python of the package's version that has PyTorch")
if(EXISTS ${KILN_TORCH_PYTHON})
  add_test(NAME torch COMMAND ${KILN_TORCH_PYTHON} ${unittest} ${PROJECT_SOURCE_DIR}/tests/torch)
else()
  set(notice "SKIPPED: there is no PyTorch. ./dev test-models runs these tests too.")
  add_test(NAME torch COMMAND ${CMAKE_COMMAND} -E echo ${notice})
  set_tests_properties(torch PROPERTIES SKIP_REGULAR_EXPRESSION ${notice})
endif()

# Both need the package onnx, which brings ml_dtypes.
set(onnx_python ${PROJECT_SOURCE_DIR}/.deps/onnxruntime/bin/python)
foreach(name ml_dtypes onnx_node)
  if(EXISTS ${onnx_python})
    add_test(NAME ${name} COMMAND ${onnx_python} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}_cases.py)
  else()
    set(notice "SKIPPED: there is no onnx. ./dev test installs it.")
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo ${notice})
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION ${notice})
  endif()
endforeach()
set_tests_properties(python example_quantise ml_dtypes onnx_node torch PROPERTIES
                     ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
