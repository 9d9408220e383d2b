cmake_minimum_required(VERSION 3.25)
project(rankwise VERSION 0.1.0 LANGUAGES CXX)

option(RANKWISE_PYTHON "Build the Python module" OFF)
option(RANKWISE_TESTS "Build the tests and benchmarks" OFF)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)
include(cmake/Gloo.cmake)
include(cmake/Cuda.cmake)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(rankwise_cli ${cli_sources})
set_target_properties(rankwise_cli PROPERTIES OUTPUT_NAME rankwise)
target_link_libraries(rankwise_cli PRIVATE rankwise CLI11::CLI11)
rankwise_internal(rankwise_cli PCH rankwise)

include(cmake/Install.cmake)

if(RANKWISE_PYTHON)
  add_subdirectory(python)
endif()
if(RANKWISE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
