# pip's build starts here, and takes Kiln in as any other project would.
if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.25)
  project(kiln_python LANGUAGES NONE)
  include(../../install/require.cmake)
  include(CheckLanguage)
  check_language(CXX)
  kiln_require(CMAKE_CXX_COMPILER g++)
  enable_language(CXX)
  add_subdirectory(../../.. library EXCLUDE_FROM_ALL)
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
kiln_require(Python_FOUND python3-dev)
if(NOT Python_FOUND)
  return()
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)

# Makes the binding of a target that nanobind has set up.
function(kiln_add_binding target)
  target_sources(${target} PRIVATE ${binding_sources})
  # Modules in one domain translate each other's exceptions, which takes a common C++ library.
  target_compile_definitions(${target} PRIVATE NB_DOMAIN=kiln)
  target_link_libraries(${target} PRIVATE kiln_in_shared_object)
  kiln_compile_by_folder(${target})
  target_link_options(${target} PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  if(SKBUILD)
    # Python prefers a package to any module of its name. So no _kiln.*.so that another
    # distribution has left in kiln/ can be imported in place of this one.
    set_target_properties(${target} PROPERTIES OUTPUT_NAME __init__)
    install(TARGETS ${target} DESTINATION kiln/_kiln)
  endif()
endfunction()

nanobind_add_module(_kiln NOMINSIZE NB_SUPPRESS_WARNINGS)
kiln_add_binding(_kiln)

if(SKBUILD)
  if(KILN_BUILD_CLI)
    add_dependencies(_kiln kiln_cli)
    install(TARGETS kiln_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  endif()
  if(TARGET kiln_onnxruntime)
    add_dependencies(_kiln kiln_onnxruntime)
    install(TARGETS kiln_onnxruntime DESTINATION kiln/_kiln)
  endif()
  if(KILN_WHEEL_TOOLS)
    include(../../install/wheel/manylinux.cmake)
  endif()
else()
  # With PYTHONPATH=build/python, the package can be imported where it is built.
  set(package ${PROJECT_BINARY_DIR}/python/kiln)
  set_target_properties(_kiln PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kiln kiln/*.py)
  foreach(module IN LISTS modules)
    cmake_path(GET module PARENT_PATH folder)
    file(MAKE_DIRECTORY ${package}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kiln/${module} ${package}/${module} SYMBOLIC)
  endforeach()
  if(TARGET kiln_onnxruntime)
    file(CREATE_LINK ${PROJECT_BINARY_DIR}/libkiln_onnxruntime.so ${package}/libkiln_onnxruntime.so
         SYMBOLIC)
  endif()
endif()
