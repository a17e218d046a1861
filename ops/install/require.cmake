# Reports a missing dependency, with the command that installs it. Configuring goes on, so that one
# run names them all.
function(kiln_require found debian_package)
  if(NOT ${found})
    # CMake does not wrap a line that is indented.
    message(SEND_ERROR "Kiln needs ${debian_package}, or your system's equivalent. On Debian, run:\n"
                       "  sudo apt-get install ${debian_package}\n")
  endif()
endfunction()
