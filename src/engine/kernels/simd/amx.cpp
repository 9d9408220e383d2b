#include "engine/kernels/simd/amx.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RANKWISE_AMX [[gnu::target("amx-tile,amx-bf16")]]

namespace rankwise::simd::amx {
namespace {

/// What `ldtilecfg` reads: here, eight registers of the full size.
struct alignas(64) Configuration {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr Configuration kConfiguration;

constexpr int64_t bytes(int64_t words) { return words * static_cast<int64_t>(sizeof(float)); }

RANKWISE_AMX void configure() { _tile_loadconfig(&kConfiguration); }
RANKWISE_AMX void release() { _tile_release(); }

/// Registers 0 to 3 are the sums, 4 and 5 the left factor's words, and 6 and 7 the right one's.
RANKWISE_AMX void multiply(const float* left, int64_t left_stride, const float* right,
                           int64_t words, float* result, int64_t result_stride) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t k = 0; k < words; k += kRegisterSide) {
    _tile_loadd(4, left + k, bytes(left_stride));
    // Streamed, so that the left rows stay in the first-level cache for the next tile.
    _tile_stream_loadd(6, right + k * kTileSide, bytes(kTileSide));
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, right + k * kTileSide + kRegisterSide, bytes(kTileSide));
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, left + kRegisterSide * left_stride + k, bytes(left_stride));
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  float* lower = result + kRegisterSide * result_stride;
  _tile_stored(0, result, bytes(result_stride));
  _tile_stored(1, result + kRegisterSide, bytes(result_stride));
  _tile_stored(2, lower, bytes(result_stride));
  _tile_stored(3, lower + kRegisterSide, bytes(result_stride));
}

}  // namespace

bool is_usable() {
  // Linux's ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_granted;
}

Registers::Registers() { configure(); }
Registers::~Registers() { release(); }

void multiply_tile(const float* left, int64_t left_stride, const float* right, int64_t words,
                   float* result, int64_t result_stride) {
  multiply(left, left_stride, right, words, result, result_stride);
}

}  // namespace rankwise::simd::amx
#endif
