# The system's Python by default, because that is the one that python3-numpy serves.
find_program(KILN_TEST_PYTHON python3 HINTS /usr/bin DOC "A Python that has NumPy")
kiln_require(KILN_TEST_PYTHON python3-numpy)

add_executable(restricted restricted.cc)
target_include_directories(restricted PRIVATE ${KILN_INCLUDE_DIR})

add_test(NAME cli COMMAND ${KILN_TEST_PYTHON} -B -m unittest discover --pattern *_test.py
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(cli PROPERTIES ENVIRONMENT KILN_PROGRAM=$<TARGET_FILE:kiln_cli>)
