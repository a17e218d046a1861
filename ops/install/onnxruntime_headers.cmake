# Sets KILN_ONNXRUNTIME_INCLUDE_DIR to a folder of ONNX Runtime's headers, if there is one. A folder
# that the user names must serve. Those that are only found are passed over if they are too old.

function(kiln_check_onnxruntime_headers result folder)
  set(version "")
  if(EXISTS ${folder}/onnxruntime_c_api.h)
    file(STRINGS ${folder}/onnxruntime_c_api.h line REGEX "^#define ORT_API_VERSION ")
    string(REGEX MATCH "[0-9]+" version "${line}")
  endif()
  if(NOT version GREATER_EQUAL 24)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT KILN_ONNXRUNTIME_INCLUDE_DIR)
  unset(KILN_ONNXRUNTIME_INCLUDE_DIR CACHE)
  set(doc "Build the provider for ONNX Runtime, whose headers are here")
  if(NOT "$ENV{KILN_ONNXRUNTIME_INCLUDE_DIR}" STREQUAL "")
    set(KILN_ONNXRUNTIME_INCLUDE_DIR $ENV{KILN_ONNXRUNTIME_INCLUDE_DIR} CACHE PATH ${doc})
  elseif(PROJECT_IS_TOP_LEVEL OR SKBUILD)
    find_path(KILN_ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h DOC ${doc}
              HINTS ${PROJECT_SOURCE_DIR}/.deps/onnxruntime-cpp ENV CONDA_PREFIX
              PATH_SUFFIXES include/onnxruntime/core/session include/onnxruntime
                            onnxruntime/core/session onnxruntime
              VALIDATOR kiln_check_onnxruntime_headers)
  endif()
endif()

if(KILN_ONNXRUNTIME_INCLUDE_DIR)
  cmake_path(ABSOLUTE_PATH KILN_ONNXRUNTIME_INCLUDE_DIR BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  set(usable TRUE)
  kiln_check_onnxruntime_headers(usable ${KILN_ONNXRUNTIME_INCLUDE_DIR})
  if(NOT usable)
    message(FATAL_ERROR "KILN_ONNXRUNTIME_INCLUDE_DIR is ${KILN_ONNXRUNTIME_INCLUDE_DIR}, which has "
                        "no onnxruntime_c_api.h of ONNX Runtime 1.24 or later.")
  endif()
else()
  message(STATUS "Leaving out the provider for ONNX Runtime, whose headers ./dev onnxruntime fetches")
endif()
