# Needs clang. The torch-free library gets coverage and sanitizers, for the fuzzer and for its tests.
set(sanitizers -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
set(instrumented -O0 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers})
target_compile_options(rankwise_objects PRIVATE ${instrumented})
target_link_options(rankwise_core PRIVATE ${sanitizers} -shared-libsan)

# Loaded first, this takes the place of the engine's own kernels.
file(GLOB simd_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/engine/kernels/simd/*.cpp)
add_library(sanitized_kernels SHARED ${simd_sources})
target_compile_options(sanitized_kernels PRIVATE -O1 -gline-tables-only -ffp-contract=off
  -Wno-pass-failed -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(sanitized_kernels PRIVATE -fsanitize=address,undefined -shared-libsan)
target_link_libraries(sanitized_kernels PRIVATE rankwise_core)
rankwise_internal(sanitized_kernels)

set(data ${PROJECT_SOURCE_DIR}/src/engine/data)
add_executable(fuzz_formats fuzz_formats.cpp ${data}/npy.cpp ${data}/tokens.cpp
  $<TARGET_OBJECTS:rankwise_objects>)
target_compile_options(fuzz_formats PRIVATE ${instrumented})
target_link_options(fuzz_formats PRIVATE ${sanitizers} -fsanitize=fuzzer)
rankwise_internal(fuzz_formats PCH rankwise_objects)
