# What the portable wheel has beyond pip's own build. build.py fills KILN_WHEEL_TOOLS.

# The static Abseil includes <ciso646>, in which a current libstdc++ has a #warning.
target_compile_options(kiln PUBLIC -Wno-cpp)

# nanobind can use the stable ABI only from Python 3.12 on. So the wheel has _kiln for 3.11, which
# prefers it, and this module for every later Python.
block()
  set(Python_INCLUDE_DIRS ${KILN_WHEEL_TOOLS}/python3.12/include/python3.12)
  nanobind_build_library(nanobind-static-abi3 AS_SYSINCLUDE)
endblock()
target_compile_definitions(nanobind-static-abi3 PUBLIC Py_LIMITED_API=0x030C0000)
nanobind_disable_stack_protector(nanobind-static-abi3)
set_target_properties(nanobind-static nanobind-static-abi3 PROPERTIES UNITY_BUILD ON
                                                                      UNITY_BUILD_BATCH_SIZE 0)

add_library(kiln_abi3 MODULE)
target_link_libraries(kiln_abi3 PRIVATE nanobind-static-abi3)
nanobind_extension_abi3(kiln_abi3)
nanobind_set_visibility(kiln_abi3)
kiln_add_binding(kiln_abi3)

# The notices of all that is linked in.
set(licenses ${SKBUILD_METADATA_DIR}/licenses)
install(DIRECTORY ${KILN_WHEEL_TOOLS}/libraries/licenses/ DESTINATION ${licenses})
install(FILES ${KILN_WHEEL_TOOLS}/compiler/share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION
        DESTINATION ${licenses} RENAME libstdc++)
install(FILES ${KILN_WHEEL_TOOLS}/../onnxruntime-cpp/LICENSE DESTINATION ${licenses} RENAME onnxruntime)
file(GLOB nanobind_license ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${nanobind_license} DESTINATION ${licenses} RENAME nanobind)
file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h robin_map)
string(REGEX REPLACE "\\*/.*" "*/\n" robin_map "${robin_map}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map "${robin_map}")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/robin-map DESTINATION ${licenses})
