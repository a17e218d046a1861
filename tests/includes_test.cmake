# Checks that includes run one way, ops -> {jit, storage} -> core, that only jit includes asmjit,
# that no header which <kiln/kiln.h> reaches names asmjit or cpuinfo, and that the library formats
# text in the way that survives a lack of memory.
# Usage: cmake -DROOT=SOURCE_DIRECTORY -P includes_test.cmake
cmake_minimum_required(VERSION 3.25)

include(${ROOT}/ops/install/public_headers.cmake)

set(core_may_include "kiln/core/")
set(jit_may_include "kiln/(core|jit)/|asmjit/")
set(storage_may_include "kiln/(core|storage)/")
set(ops_may_include "kiln/(core|jit|storage|ops)/|kiln/kiln(_c)?\\.h")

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
    endforeach()
    file(READ ${ROOT}/${file} text)
    if(NOT file MATCHES "^ops/frontends/python/" AND text MATCHES "absl::Str(Append)?Format\\(")
      message(SEND_ERROR "${file} must call StringPrintf, not ${CMAKE_MATCH_0})")
    endif()
  endforeach()
endforeach()

kiln_public_headers(${ROOT} public_headers)
foreach(header IN LISTS public_headers)
  file(READ ${ROOT}/${header} text)
  string(TOLOWER "${text}" text)
  if(text MATCHES "asmjit|cpuinfo")
    message(SEND_ERROR "${header} is public but names ${CMAKE_MATCH_0}")
  endif()
endforeach()
