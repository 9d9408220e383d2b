# Needs clang. Only the parsers and what they call are built, each with coverage and sanitizers.
set(patterns base/*.cpp layout/placement.cpp numeric/*.cpp formats/*.cpp diff/checkpoint_values.cpp
  check/allowance.cpp check/diagnose.cpp check/error_map.cpp check/judge.cpp check/permutation.cpp
  check/tiling.cpp)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
file(GLOB sources CONFIGURE_DEPENDS ${patterns})
list(FILTER sources EXCLUDE REGEX "formats/(hub|recording)")

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_executable(fuzz_formats fuzz_formats.cpp ${sources})
target_compile_options(fuzz_formats PRIVATE -O1 -gline-tables-only ${sanitizers})
target_compile_definitions(fuzz_formats PRIVATE _GLIBCXX_ASSERTIONS)
target_link_options(fuzz_formats PRIVATE ${sanitizers})
target_precompile_headers(fuzz_formats PRIVATE ${core_headers})
rankwise_internal(fuzz_formats)
