add_library(kiln_blas SHARED blas.cc ${PROJECT_SOURCE_DIR}/core/platform/code/next_routine.cc)
set_target_properties(kiln_blas PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH $ORIGIN
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(kiln_blas PRIVATE kiln::kiln ${CMAKE_DL_LIBS})
target_link_options(kiln_blas PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(KILN_INSTALL)
  install(TARGETS kiln_blas)
endif()
