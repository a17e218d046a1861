find_program(KILN_TEST_PYTHON python3 HINTS /usr/bin DOC "A Python that has NumPy")
kiln_require(KILN_TEST_PYTHON python3-numpy)
add_test(NAME docs COMMAND ${KILN_TEST_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/references_test.py)
