# The shared library, kiln::kiln, and the rules that install it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(kiln_shared SHARED $<TARGET_OBJECTS:kiln>)
add_library(kiln::kiln ALIAS kiln_shared)
# Until 1.0, a minor release may change the C++ ABI.
set_target_properties(kiln_shared PROPERTIES
  OUTPUT_NAME kiln EXPORT_NAME kiln LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})
target_compile_features(kiln_shared INTERFACE cxx_std_20)
target_include_directories(kiln_shared INTERFACE $<BUILD_INTERFACE:${KILN_INCLUDE_DIR}>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(kiln_shared PUBLIC ${KILN_ABSEIL_TARGETS} PRIVATE kiln_in_shared_object)
target_link_options(kiln_shared PRIVATE LINKER:--version-script=${exports}
                                        LINKER:-Bsymbolic-functions)

if(NOT KILN_INSTALL)
  return()
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
install(TARGETS kiln_shared EXPORT kiln)
install(EXPORT kiln NAMESPACE kiln:: FILE kiln-targets.cmake DESTINATION ${package_dir})
# Source keeps working in later releases, whatever becomes of the ABI.
write_basic_package_version_file(kiln-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES kiln-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/kiln-config-version.cmake
        DESTINATION ${package_dir})

# The file finds the rest from where it lies, so any --prefix will do and the tree may be moved.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM KILN_ABSEIL_LIBRARIES PREPEND absl_ OUTPUT_VARIABLE abseil_modules)
list(JOIN abseil_modules " " abseil_modules)
configure_file(kiln.pc.in kiln.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

include(public_headers.cmake)
kiln_public_headers(${PROJECT_SOURCE_DIR} headers)
set(include_dir ${CMAKE_INSTALL_INCLUDEDIR}/kiln)
install(FILES ../kiln.h ../frontends/c/kiln_c.h DESTINATION ${include_dir})
list(REMOVE_ITEM headers ops/kiln.h)
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${PROJECT_SOURCE_DIR}/${header} DESTINATION ${include_dir}/${folder})
endforeach()
