# The plug-in for llama.cpp: libggml-kiln.so, which users preload, and libkiln_ggml.so, which that
# loads once it has met a ggml.
cmake_path(ABSOLUTE_PATH KILN_LLAMA_SOURCE BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE tree)
set(ggml ${tree}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-cpu/traits.h)
  message(FATAL_ERROR "KILN_LLAMA_SOURCE is ${tree}, which has no ggml/src/ggml-cpu/traits.h. "
                      "Name the top of llama.cpp's source tree.")
endif()

# The plug-in serves only the ggml that reports these two, which are found as ggml's build does.
file(STRINGS ${ggml}/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
if(NOT version VERSION_GREATER_EQUAL 1.0)
  message(FATAL_ERROR "The plug-in needs ggml 1.0 or later, but ${ggml} is version \"${version}\".")
endif()
execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${ggml} OUTPUT_VARIABLE commit
                RESULT_VARIABLE no_commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(no_commit)
  set(commit unknown)
endif()
# Look again after a pull or a checkout.
execute_process(COMMAND git rev-parse --path-format=absolute --git-path logs/HEAD
                WORKING_DIRECTORY ${ggml} OUTPUT_VARIABLE history OUTPUT_STRIP_TRAILING_WHITESPACE
                ERROR_QUIET)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml}/CMakeLists.txt ${history})

file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/preload\\.cc$")
add_library(kiln_ggml MODULE ${sources})
kiln_compile_by_folder(kiln_ggml)
set_target_properties(kiln_ggml PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(kiln_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
set_property(SOURCE ggml_library.cc PROPERTY COMPILE_DEFINITIONS
             KILN_GGML_VERSION="${version}" KILN_GGML_COMMIT="${commit}")
set_property(SOURCE ggml_library.cc PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(kiln_ggml PRIVATE kiln::kiln ${CMAKE_DL_LIBS})

add_library(ggml-kiln MODULE preload.cc)
add_dependencies(ggml-kiln kiln_ggml)
target_include_directories(ggml-kiln PRIVATE ${KILN_INCLUDE_DIR})
target_compile_options(ggml-kiln PRIVATE -fno-exceptions)
target_link_libraries(ggml-kiln PRIVATE ${CMAKE_DL_LIBS})

# Neither links ggml, whose functions are looked up in the copy that the process has.
foreach(target kiln_ggml ggml-kiln)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
    BUILD_RPATH ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--no-undefined LINKER:-z,nodelete
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endforeach()
if(KILN_INSTALL)
  install(TARGETS kiln_ggml ggml-kiln LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
