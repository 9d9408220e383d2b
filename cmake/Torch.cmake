# Defines rankwise_torch from TORCH_ROOT, the folder of torch's Python package. The installed CMake
# package uses this too. find_package(Torch) would add rpaths that lead nowhere, and demand nvcc.
set(conda_include ${TORCH_ROOT}/../../../../include)
find_path(TORCH_INCLUDE_DIR ATen/ATen.h
  PATHS ${TORCH_ROOT}/include ${conda_include} NO_DEFAULT_PATH REQUIRED)

# Under conda, torch/lib holds only links, through which the libraries would not find their own.
get_filename_component(TORCH_LIBRARY_DIR ${TORCH_ROOT}/lib/libtorch_cpu.so REALPATH)
get_filename_component(TORCH_LIBRARY_DIR ${TORCH_LIBRARY_DIR} DIRECTORY)
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS ${TORCH_LIBRARY_DIR} NO_DEFAULT_PATH REQUIRED)
find_library(C10_LIBRARY c10 PATHS ${TORCH_LIBRARY_DIR} NO_DEFAULT_PATH REQUIRED)

add_library(rankwise_torch INTERFACE IMPORTED)
target_include_directories(rankwise_torch INTERFACE
  ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_compile_definitions(rankwise_torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(rankwise_torch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})
