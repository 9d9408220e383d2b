# Needs clang. The torch-free library gets coverage and sanitizers, for the fuzzer and for its tests.
set(sanitizers -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
set(instrumented -O0 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers})
target_compile_options(rankwise_objects PRIVATE ${instrumented})
target_link_options(rankwise_core PRIVATE ${sanitizers} -shared-libsan)

set(data ${PROJECT_SOURCE_DIR}/src/engine/data)
add_executable(fuzz_formats fuzz_formats.cpp ${data}/npy.cpp ${data}/tokens.cpp
  $<TARGET_OBJECTS:rankwise_objects>)
target_compile_options(fuzz_formats PRIVATE ${instrumented})
target_link_options(fuzz_formats PRIVATE ${sanitizers} -fsanitize=fuzzer)
rankwise_internal(fuzz_formats PCH rankwise_objects)
