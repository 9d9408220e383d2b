#pragma once

// Each instruction set that Highway compiles for costs build time, and these gain us nothing. SVE's
// vectors cannot stand in arrays.
#define RANKWISE_UNUSED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

// Of those after AVX-512, only the product gains from two: the first that has bf16 instructions,
// and Sapphire Rapids, which has AMX. Older releases of Highway name neither.
#ifdef RANKWISE_WANTS_BF16
#define HWY_DISABLED_TARGETS \
  (RANKWISE_UNUSED_TARGETS | ((2 * HWY_AVX3_DL - 1) & ~(HWY_AVX3_DL / 2 | HWY_AVX3_DL / 8)))
#else
#define HWY_DISABLED_TARGETS (RANKWISE_UNUSED_TARGETS | (HWY_AVX3 - 1))
#endif
