# Two libraries: rankwise_core, whose rooms include no torch header, and rankwise above it.
set(core_rooms base layout numeric formats check collective_log diff)
set(torch_rooms comm kernels parallel testing record models train verify)
set(RANKWISE_ROOMS ".*" CACHE STRING "Build only the rooms that match, to test them alone")
list(FILTER core_rooms INCLUDE REGEX "^(${RANKWISE_ROOMS})$")
list(FILTER torch_rooms INCLUDE REGEX "^(${RANKWISE_ROOMS})$")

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

function(rankwise_library target rooms headers)
  list(TRANSFORM rooms REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${rooms})
  add_library(${target} SHARED ${sources})
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_precompile_headers(${target} PRIVATE ${headers})
  rankwise_internal(${target})
endfunction()

rankwise_library(rankwise_core "${core_rooms}" "${core_headers}")
rankwise_library(rankwise "${torch_rooms}" "${torch_headers}")
target_link_libraries(rankwise PUBLIC rankwise_core rankwise_torch)

# The library carries its Python step as text, so that it works wherever it is installed.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/formats/hub.py)
file(READ ${PROJECT_SOURCE_DIR}/src/formats/hub.py hub_script)
configure_file(cmake/hub_script.h.in include/generated/hub_script.h @ONLY)
set_property(SOURCE src/formats/hub.cpp PROPERTY INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/include)
