set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)

# A precompiled header fits only identical flags, so executables are compiled as libraries are.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_COMPILE_OPTIONS_PIE -fPIC)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fopenmp-simd)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld HAVE_LLD)
  if(HAVE_LLD)
    add_link_options(-fuse-ld=lld)
  endif()
endif()

# The system's g++ is not pinned, so a new warning of its must not stop a user's build. Version 12
# raises these falsely inside std::string.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  add_compile_options(-Wno-array-bounds -Wno-restrict -Wno-stringop-overflow)
endif()
