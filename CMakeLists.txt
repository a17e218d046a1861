cmake_minimum_required(VERSION 3.25)
file(STRINGS ops/version.h kiln_version REGEX "^#define KILN_VERSION_")
string(REGEX MATCHALL "[0-9]+" kiln_version "${kiln_version}")
list(JOIN kiln_version . kiln_version)
project(kiln VERSION ${kiln_version} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ops/version.h)

option(KILN_BUILD_CLI "Build the kiln program" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BUILD_PYTHON "Build the Python package, which needs nanobind" OFF)
set(KILN_LLAMA_SOURCE "" CACHE PATH "Build the plug-in for the llama.cpp whose source is here")
option(KILN_INSTALL "Add Kiln's files to cmake --install" ${PROJECT_IS_TOP_LEVEL})
option(KILN_UNITY_BUILD "Compile each top-level folder as one file: faster from scratch, slower after an edit" ON)
option(KILN_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Contraction would let the compiler choose where to round.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${KILN_WERROR}>:-Werror>)

include(ops/install/require.cmake)

# Instantiating the same templates for every file would take most of the build's time. The price is
# that private names must differ among a target's files under one top-level folder.
function(kiln_compile_by_folder target)
  if(NOT KILN_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # g++ takes a source that is included for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${kiln_SOURCE_DIR} OUTPUT_VARIABLE relative)
    # The back ends give the same private names to different things.
    string(REGEX MATCH "^(jit/arm|[^/]+)" folder ${relative})
    string(MAKE_C_IDENTIFIER ${folder} folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

find_package(Threads REQUIRED)
find_package(absl CONFIG QUIET)
kiln_require(absl_FOUND libabsl-dev)
find_package(asmjit CONFIG QUIET)
kiln_require(asmjit_FOUND libasmjit-dev)
# Debian's CMake configuration for cpuinfo names a wrong path.
find_library(KILN_CPUINFO_LIBRARY cpuinfo)
kiln_require(KILN_CPUINFO_LIBRARY libcpuinfo-dev)

# Every header is reached as kiln/..., so that no core/ or ops/ lands on a user's include path.
set(KILN_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${KILN_INCLUDE_DIR}/kiln)
foreach(path core jit storage ops ops/kiln.h ops/frontends/c/kiln_c.h tests bench)
  cmake_path(GET path FILENAME name)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${KILN_INCLUDE_DIR}/kiln/${name} SYMBOLIC)
endforeach()

# The sources are compiled once, into this archive. The program and the tests link it, since they
# reach internals; the shared library, which is what users get, is made of it too.
file(GLOB_RECURSE kiln_sources CONFIGURE_DEPENDS core/*.cc jit/*.cc storage/*.cc ops/*.cc)
list(FILTER kiln_sources EXCLUDE REGEX "/ops/frontends/(blas|llama|onnxruntime|python)/")
# Its search starts from the library that holds it, so it is compiled into libkiln_blas alone.
list(FILTER kiln_sources EXCLUDE REGEX "/core/platform/code/next_routine.cc$")
add_library(kiln STATIC ${kiln_sources})
set_target_properties(kiln PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                      VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(kiln PRIVATE -fno-semantic-interposition)
kiln_compile_by_folder(kiln)
# Only a shared object links this one.
set_source_files_properties(jit/runtime/wrapped_stderr.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_features(kiln PUBLIC cxx_std_20)
# Parsing these would otherwise take most of the build's time.
target_precompile_headers(kiln PRIVATE <algorithm> <array> <cmath> <memory> <optional> <vector>
                          <absl/hash/hash.h> <absl/status/statusor.h> <absl/strings/str_format.h>
                          <absl/strings/str_join.h>)
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${KILN_INCLUDE_DIR}>)
set(KILN_ABSEIL_LIBRARIES function_ref hash inlined_vector span status statusor str_format strings)
list(TRANSFORM KILN_ABSEIL_LIBRARIES PREPEND absl:: OUTPUT_VARIABLE KILN_ABSEIL_TARGETS)
target_link_libraries(kiln PUBLIC ${KILN_ABSEIL_TARGETS}
                           PRIVATE asmjit::asmjit ${KILN_CPUINFO_LIBRARY} Threads::Threads
                                   ${CMAKE_DL_LIBS})

# The archive, for a shared object to link. That is never unloaded, since the default context's
# workers outlive every call.
add_library(kiln_in_shared_object INTERFACE)
target_link_libraries(kiln_in_shared_object INTERFACE kiln)
target_link_options(kiln_in_shared_object INTERFACE LINKER:--wrap=stderr LINKER:--exclude-libs,ALL
                                                    LINKER:-z,nodelete)

add_subdirectory(ops/install)
add_subdirectory(ops/frontends/blas)

if(KILN_LLAMA_SOURCE)
  add_subdirectory(ops/frontends/llama)
endif()
include(ops/install/onnxruntime_headers.cmake)
if(KILN_ONNXRUNTIME_INCLUDE_DIR)
  add_subdirectory(ops/frontends/onnxruntime)
endif()
if(KILN_BUILD_PYTHON)
  add_subdirectory(ops/frontends/python)
endif()
if(KILN_BUILD_CLI OR KILN_BUILD_TESTS)
  add_subdirectory(bench/check)
endif()
if(KILN_BUILD_CLI)
  add_subdirectory(bench)
endif()
if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
