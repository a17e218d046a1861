# The execution provider for ONNX Runtime. It links nothing of ONNX Runtime, which hands it a table
# of functions.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(kiln_onnxruntime MODULE ${sources})
kiln_compile_by_folder(kiln_onnxruntime)
target_include_directories(kiln_onnxruntime SYSTEM PRIVATE ${KILN_ONNXRUNTIME_INCLUDE_DIR})
target_compile_definitions(kiln_onnxruntime PRIVATE ORT_API_MANUAL_INIT)
# g++ 12 merges the identical members of different InlinedVectors, and then mistakes their bounds.
# It also objects that moving one copies its unused elements.
target_compile_options(kiln_onnxruntime PRIVATE
                       "$<$<CXX_COMPILER_ID:GNU>:-Wno-array-bounds;-Wno-maybe-uninitialized>")
target_precompile_headers(kiln_onnxruntime PRIVATE <kiln/kiln.h> <onnxruntime_cxx_api.h>)
set_target_properties(kiln_onnxruntime PROPERTIES CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(kiln_onnxruntime PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(SKBUILD)
  # Python's package has no libkiln.so. Its copy of the library is inside the native module.
  target_link_libraries(kiln_onnxruntime PRIVATE kiln_in_shared_object)
else()
  target_link_libraries(kiln_onnxruntime PRIVATE kiln::kiln)
  set_target_properties(kiln_onnxruntime PROPERTIES INSTALL_RPATH $ORIGIN)
endif()
if(KILN_INSTALL)
  install(TARGETS kiln_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
