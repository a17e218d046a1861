# A user's project, in the one LANGUAGE of its one SOURCE.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES ${LANGUAGE})
find_package(kiln 0.1 REQUIRED)
add_executable(consumer ${SOURCE})
target_link_libraries(consumer PRIVATE kiln::kiln)
