find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
find_package(CLI11 REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_path(FMT_INCLUDE_DIR fmt/format.h REQUIRED)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${TORCH_ROOT}/version.py TORCH_VERSION REGEX "^__version__")
string(REGEX MATCH "[0-9][^+'\"]*" TORCH_VERSION "${TORCH_VERSION}")
find_library(TORCH_CPU_LIBRARY torch_cpu HINTS ${TORCH_ROOT}/lib REQUIRED)
find_library(C10_LIBRARY c10 HINTS ${TORCH_ROOT}/lib REQUIRED)

add_library(rankwise_torch INTERFACE)
target_include_directories(rankwise_torch SYSTEM INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_compile_definitions(rankwise_torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(rankwise_torch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})

# What our own sources see and users do not.
add_library(rankwise_private INTERFACE)
target_include_directories(rankwise_private INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(rankwise_private SYSTEM INTERFACE ${FMT_INCLUDE_DIR})
target_compile_definitions(rankwise_private INTERFACE
  FMT_HEADER_ONLY XXH_INLINE_ALL RANKWISE_VERSION="${PROJECT_VERSION}")
target_link_libraries(rankwise_private INTERFACE
  hwy::hwy nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX Threads::Threads)
