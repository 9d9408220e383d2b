# Two libraries: rankwise_core is src/common and src/checker, which include no torch header, and
# rankwise is src/engine.
set(RANKWISE_ENGINE_FOLDERS "*" CACHE STRING "Build only these of src/engine, to test them alone")
list(TRANSFORM RANKWISE_ENGINE_FOLDERS PREPEND engine/ OUTPUT_VARIABLE engine_folders)
list(TRANSFORM engine_folders REPLACE "/\\*$" "")

set(core_headers
  <algorithm> <chrono> <filesystem> <fstream> <functional> <map> <memory> <mutex> <numeric>
  <optional> <set> <span> <string> <thread> <unordered_map> <variant> <vector>
  <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)
set(torch_headers ${core_headers} <ATen/ATen.h> <torch/csrc/distributed/c10d/Backend.hpp>)

# Lets a target include src/, with the precompiled header of another.
function(rankwise_internal target)
  cmake_parse_arguments(ARG "" PCH "" ${ARGN})
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:rankwise_private>)
  if(ARG_PCH)
    target_precompile_headers(${target} REUSE_FROM ${ARG_PCH})
  endif()
endfunction()

function(rankwise_sources target folders headers)
  list(TRANSFORM folders REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders})
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  target_precompile_headers(${target} PRIVATE ${headers})
  rankwise_internal(${target})
endfunction()

# Python's library takes these objects too.
add_library(rankwise_objects OBJECT)
rankwise_sources(rankwise_objects "common;checker" "${core_headers}")

# The command carries this as text, since the program may run under another Python.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  python/rankwise/_startup/sitecustomize.py)
file(READ ${PROJECT_SOURCE_DIR}/python/rankwise/_startup/sitecustomize.py startup_script)
configure_file(src/checker/check/startup_script.h.in include/generated/startup_script.h @ONLY)
set_property(SOURCE src/checker/check/command_runner.cpp
  PROPERTY INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/include)

add_library(rankwise_core SHARED $<TARGET_OBJECTS:rankwise_objects>)
target_include_directories(rankwise_core PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(rankwise_core PUBLIC cxx_std_20)
rankwise_internal(rankwise_core)

if(NOT RANKWISE_ENGINE)
  return()
endif()
add_library(rankwise SHARED)
rankwise_sources(rankwise "${engine_folders}" "${torch_headers}")
target_link_libraries(rankwise PUBLIC rankwise_core rankwise_torch)

# These include no torch header. Their bits must not depend on what a compiler chooses to fuse.
file(GLOB simd_sources CONFIGURE_DEPENDS src/engine/kernels/simd/*.cpp)
set_source_files_properties(${simd_sources} PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off SKIP_PRECOMPILE_HEADERS ON)

# The library carries its Python steps as text, so that it works wherever it is installed.
foreach(module files hub text records chats documents main) # each after those that it imports
  set(file ${PROJECT_SOURCE_DIR}/src/engine/data/python_steps/${module}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} source)
  string(APPEND python_steps "{\"${module}\", R\"python(${source})python\"},\n")
endforeach()
if(NOT SKBUILD) # a wheel's command names its own interpreter
  set(build_python ${Python_EXECUTABLE})
endif()
configure_file(src/engine/data/python_steps.h.in include/generated/python_steps.h @ONLY)
set_property(SOURCE src/engine/data/python_step.cpp src/engine/data/tokenizer.cpp
  PROPERTY INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/include)

include(${CMAKE_CURRENT_LIST_DIR}/Gloo.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)
