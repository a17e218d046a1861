if(KILN_INSTALL AND KILN_BUILD_CLI)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install-test ${PROJECT_BINARY_DIR}
                                ${PROJECT_VERSION})
endif()
