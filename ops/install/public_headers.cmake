# The public interface is whatever <kiln/kiln.h> reaches. Those headers are installed.

function(kiln_read_includes file result)
  file(STRINGS ${file} lines REGEX "^ *# *include")
  list(TRANSFORM lines REPLACE "^ *# *include *[<\"]([^>\"]*)[>\"].*" "\\1")
  set(${result} ${lines} PARENT_SCOPE)
endfunction()

# The paths are relative to `root`, the top of the source tree.
function(kiln_public_headers root result)
  set(pending ops/kiln.h)
  set(headers)
  while(pending)
    list(POP_FRONT pending header)
    list(APPEND headers ${header})
    kiln_read_includes(${root}/${header} includes)
    list(FILTER includes INCLUDE REGEX "^kiln/")
    list(TRANSFORM includes REPLACE "^kiln/(.*)" "\\1")
    list(APPEND pending ${includes})
    list(REMOVE_ITEM pending ${headers})
  endwhile()
  set(${result} ${headers} PARENT_SCOPE)
endfunction()
