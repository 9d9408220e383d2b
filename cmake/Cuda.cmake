# Adds --device cuda and NCCL if torch has CUDA. No kernel of ours is compiled, so no nvcc is needed:
# only the headers of CUDA and NCCL that torch's own include.
option(RANKWISE_CUDA "Support CUDA and NCCL, if torch does" ON)
if(NOT RANKWISE_CUDA OR NOT EXISTS ${TORCH_LIBRARY_DIR}/libtorch_cuda.so)
  return()
endif()

# The layout of ProcessGroupNCCL depends on NCCL's version, so the copy beside torch comes first.
file(GLOB beside_torch ${TORCH_ROOT}/../nvidia/*/include ${TORCH_INCLUDE_DIR}/../targets/*/include)
set(toolkit $ENV{CUDA_HOME}/include /usr/local/cuda/include)
set(cuda_includes)
foreach(header nccl.h cuda_runtime.h crt/host_config.h nv/target cublas_v2.h cusparse.h cusolverDn.h)
  string(MAKE_C_IDENTIFIER CUDA_INCLUDE_${header} folder)
  find_path(${folder} ${header} HINTS ${beside_torch} ${TORCH_INCLUDE_DIR} PATHS ${toolkit})
  if(NOT ${folder})
    message(WARNING "torch has CUDA, but ${header} was not found, so Rankwise is built for the CPU "
                    "alone. For GPUs, install the CUDA toolkit and set CUDA_HOME.")
    return()
  endif()
  list(APPEND cuda_includes ${${folder}})
endforeach()

set(RANKWISE_WITH_CUDA ON)
target_include_directories(rankwise SYSTEM PRIVATE ${cuda_includes})
set_source_files_properties(src/engine/comm/cuda.cpp PROPERTIES
  COMPILE_DEFINITIONS USE_C10D_NCCL SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(rankwise PRIVATE
  ${TORCH_LIBRARY_DIR}/libtorch_cuda.so ${TORCH_LIBRARY_DIR}/libc10_cuda.so)
