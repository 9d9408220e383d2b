find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/find_torch.py
  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(NOT TORCH_ROOT)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch: pip install torch, "
                      "or choose another interpreter with -DPython_EXECUTABLE=PATH")
endif()
file(STRINGS ${TORCH_ROOT}/version.py TORCH_VERSION REGEX "^__version__")
string(REGEX MATCH "[0-9][^+'\"]*" TORCH_VERSION "${TORCH_VERSION}")
include(${CMAKE_CURRENT_LIST_DIR}/Torch.cmake)

set(RANKWISE_ENGINE ON)
if(TORCH_VERSION VERSION_LESS 2.11)
  set(RANKWISE_ENGINE OFF)
  message(WARNING "The engine needs torch 2.11 or later, and ${TORCH_ROOT} is ${TORCH_VERSION}, "
                  "so only the checker is built.")
endif()

# All that is missing is named at once, with its Debian and its conda-forge package.
macro(need found debian conda)
  if(NOT ${found})
    string(APPEND missing_debian " ${debian}")
    string(APPEND missing_conda " ${conda}")
  endif()
endmacro()

find_package(OpenMP QUIET)
need(OpenMP_CXX_FOUND libomp-dev llvm-openmp)
find_package(CLI11 QUIET)
need(CLI11_FOUND libcli11-dev cli11)
find_package(hwy QUIET)
need(hwy_FOUND libhwy-dev libhwy)
find_package(nlohmann_json QUIET)
need(nlohmann_json_FOUND nlohmann-json3-dev nlohmann_json)
find_path(TOML_INCLUDE_DIR toml++/toml.h)
need(TOML_INCLUDE_DIR libtomlplusplus-dev tomlplusplus)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
need(XXHASH_INCLUDE_DIR libxxhash-dev xxhash)
# torch's headers include fmt, so its own copy comes first.
find_path(FMT_INCLUDE_DIR fmt/format.h HINTS ${TORCH_INCLUDE_DIR})
need(FMT_INCLUDE_DIR libfmt-dev fmt)
if(RANKWISE_TESTS)
  find_package(GTest QUIET)
  need(GTest_FOUND libgtest-dev gtest)
endif()
if(missing_debian)
  message(FATAL_ERROR "Libraries are missing. Install them with one of:\n"
                      "  sudo apt-get install${missing_debian}\n"
                      "  conda install -c conda-forge${missing_conda}\n")
endif()

# What our own sources see and users do not.
add_library(rankwise_private INTERFACE)
target_include_directories(rankwise_private INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(rankwise_private SYSTEM INTERFACE
  ${FMT_INCLUDE_DIR} ${TOML_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_compile_definitions(rankwise_private INTERFACE
  XXH_INLINE_ALL RANKWISE_VERSION="${PROJECT_VERSION}")
target_link_libraries(rankwise_private INTERFACE
  hwy::hwy nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# Compiling fmt into every file is slow, so link it where it comes with its headers.
find_library(FMT_LIBRARY fmt PATHS ${FMT_INCLUDE_DIR}/../lib NO_DEFAULT_PATH)
if(FMT_LIBRARY)
  target_link_libraries(rankwise_private INTERFACE ${FMT_LIBRARY})
else()
  target_compile_definitions(rankwise_private INTERFACE FMT_HEADER_ONLY)
endif()
