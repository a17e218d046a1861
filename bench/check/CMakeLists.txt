# The scalar reference and the self-check, for `kiln check` and the tests.
file(GLOB check_sources CONFIGURE_DEPENDS *.cc)
add_library(kiln_check STATIC EXCLUDE_FROM_ALL ${check_sources})
target_link_libraries(kiln_check PUBLIC kiln)
kiln_compile_by_folder(kiln_check)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)  # Here optimising saves more time than it takes.
  target_compile_options(kiln_check PRIVATE $<$<CONFIG:Sanitized>:-O1>)
endif()
