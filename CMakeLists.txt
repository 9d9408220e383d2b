cmake_minimum_required(VERSION 3.25)
project(rankwise VERSION 0.1.0 LANGUAGES CXX)

option(RANKWISE_PYTHON "Build the Python package" OFF)
option(RANKWISE_PORTABLE "Link Python's library for other machines, as ./dev wheel does" OFF)
option(RANKWISE_TESTS "Build the tests and benchmarks" OFF)
option(RANKWISE_FUZZ "Build the fuzzer of the file formats" OFF)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)

# `rankwise` runs the commands that need no LibTorch, and hands the others to `rankwise-engine`.
file(GLOB front_sources src/cli/front.cpp src/cli/check.cpp src/cli/diff.cpp src/cli/explain.cpp)
file(GLOB engine_sources CONFIGURE_DEPENDS src/cli/*.cpp)
list(REMOVE_ITEM engine_sources ${front_sources})

add_executable(rankwise_cli ${front_sources})
set_target_properties(rankwise_cli PROPERTIES OUTPUT_NAME rankwise)
# It has no torch to borrow OpenMP from, and calls it only through dlsym.
target_link_libraries(rankwise_cli PRIVATE rankwise_core CLI11::CLI11
  -Wl,--push-state,--no-as-needed ${OpenMP_CXX_LIBRARIES} -Wl,--pop-state)
rankwise_internal(rankwise_cli PCH rankwise_objects)

if(RANKWISE_ENGINE)
  add_executable(rankwise_engine ${engine_sources})
  set_target_properties(rankwise_engine PROPERTIES OUTPUT_NAME rankwise-engine)
  target_link_libraries(rankwise_engine PRIVATE rankwise CLI11::CLI11)
  rankwise_internal(rankwise_engine PCH rankwise)
  add_dependencies(rankwise_cli rankwise_engine)
endif()

include(cmake/Install.cmake)

if(RANKWISE_PYTHON)
  add_subdirectory(python)
endif()
if(RANKWISE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
if(RANKWISE_FUZZ)
  add_subdirectory(fuzz)
endif()
