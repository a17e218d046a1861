# Checks the library's structure:
#  - includes run one way, ops -> {jit, storage} -> core, and only jit includes asmjit;
#  - only core/platform includes the operating system's headers, or calls it;
#  - no folder has more than 30 files;
#  - no header that <kiln/kiln.h> reaches names asmjit or cpuinfo;
#  - text is formatted in the way that survives a lack of memory.
# Usage: cmake -DROOT=SOURCE_DIRECTORY -P includes_test.cmake
cmake_minimum_required(VERSION 3.25)

include(${ROOT}/ops/install/public_headers.cmake)

set(core_may_include "kiln/core/")
set(jit_may_include "kiln/(core|jit)/|asmjit/")
set(storage_may_include "kiln/(core|storage)/")
set(ops_may_include "kiln/(core|jit|storage|ops)/|kiln/kiln(_c)?\\.h")

# A plug-in is a program's use of the library, and cannot reach core/platform.
set(may_call_system "^(core/platform/|ops/frontends/(llama/|onnxruntime/session\\.cc))")
# Any other header that ends in .h is the operating system's.
set(portable_headers "^(kiln|absl|asmjit|nanobind)/|^(stddef|stdint|cxxabi|onnxruntime_[a-z]+_api|[a-z]+intrin)\\.h$")
set(system_headers_of_cxx "^(csignal|filesystem|fstream)$")
# These need no header of the system's, or come with one of the C++ library's.
set(system_calls "[^A-Za-z_.](pthread_[a-z_]+|sched_[a-z]+|(secure_)?getenv|getpid|syscall|sysconf|fopen)\\(")
set(most_files 30)

foreach(layer core jit storage ops)
  file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/${layer}/*.h ${ROOT}/${layer}/*.cc)
  if(NOT files)
    message(SEND_ERROR "${ROOT}/${layer} holds no source")
  endif()
  foreach(file IN LISTS files)
    kiln_read_includes(${ROOT}/${file} includes)
    foreach(include IN LISTS includes)
      if(include MATCHES "\\.\\./" OR (include MATCHES "^(kiln|asmjit)/"
                                       AND NOT include MATCHES "^(${${layer}_may_include})"))
        message(SEND_ERROR "${file} may not include ${include}")
      endif()
      if(NOT file MATCHES "${may_call_system}" AND (include MATCHES "${system_headers_of_cxx}"
         OR (include MATCHES "\\.h$" AND NOT include MATCHES "${portable_headers}")))
        message(SEND_ERROR "${file} includes ${include}, which belongs in core/platform")
      endif()
    endforeach()
    file(READ ${ROOT}/${file} text)
    if(NOT file MATCHES "${may_call_system}" AND text MATCHES "${system_calls}")
      message(SEND_ERROR "${file} calls ${CMAKE_MATCH_1}, which belongs in core/platform")
    endif()
    if(NOT file MATCHES "^ops/frontends/python/" AND text MATCHES "absl::Str(Append)?Format\\(")
      message(SEND_ERROR "${file} must call StringPrintf, not ${CMAKE_MATCH_0})")
    endif()
  endforeach()
endforeach()

file(GLOB_RECURSE paths LIST_DIRECTORIES true ${ROOT}/core/* ${ROOT}/jit/* ${ROOT}/storage/*
     ${ROOT}/ops/* ${ROOT}/bench/*)
foreach(folder ${ROOT}/core ${ROOT}/jit ${ROOT}/storage ${ROOT}/ops ${ROOT}/bench ${paths})
  file(GLOB files LIST_DIRECTORIES false ${folder}/*)
  list(LENGTH files count)
  if(count GREATER most_files)
    message(SEND_ERROR "${folder} has ${count} files, and ${most_files} is the most")
  endif()
endforeach()

kiln_public_headers(${ROOT} public_headers)
foreach(header IN LISTS public_headers)
  file(READ ${ROOT}/${header} text)
  string(TOLOWER "${text}" text)
  if(text MATCHES "asmjit|cpuinfo")
    message(SEND_ERROR "${header} is public but names ${CMAKE_MATCH_0}")
  endif()
endforeach()
