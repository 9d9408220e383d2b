# Needs clang. Only the parsers and what they call are built, each with coverage and sanitizers.
set(patterns common/*.cpp checker/judge/*.cpp checker/diff/checkpoint_values.cpp
  engine/data/npy.cpp engine/data/tokens.cpp)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_executable(fuzz_formats fuzz_formats.cpp ${sources})
target_compile_options(fuzz_formats PRIVATE -O1 -gline-tables-only ${sanitizers})
target_compile_definitions(fuzz_formats PRIVATE _GLIBCXX_ASSERTIONS)
target_link_options(fuzz_formats PRIVATE ${sanitizers})
target_precompile_headers(fuzz_formats PRIVATE ${core_headers})
rankwise_internal(fuzz_formats)
