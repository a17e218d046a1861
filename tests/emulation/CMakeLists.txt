add_library(keep_code MODULE EXCLUDE_FROM_ALL keep_code.cc)
