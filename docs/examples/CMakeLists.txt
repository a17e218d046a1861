# Each example checks its own result, and fails if that is wrong.
file(GLOB examples CONFIGURE_DEPENDS *.cc)
# This one needs ONNX Runtime and a model, so tests/onnxruntime builds and runs it.
list(FILTER examples EXCLUDE REGEX "/onnxruntime_session\\.cc$")
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE kiln::kiln)
  add_test(NAME example_${name} COMMAND example_${name})
endforeach()
