// The kernels for AVX-512-BF16. Both sides of a product are bfloat16, and sums are float32.
//
// There are two variants, with the same bits. `dot` uses vdpbf16ps. `fused` does what that instruction is specified to
// do, with two float32 FMAs, which Intel's cores finish in half the time.
#include <cstdlib>

#include "engine.h"

#if defined(__x86_64__)
KVBATON_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")
namespace kvbaton::avx512_bf16::dot {

constexpr int kLanes = 16, kTileRows = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVBATON_INLINE Floats dot_pairs(Floats sums, Words a, Words b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
KVBATON_INLINE __m256i to_bf16(Floats value) { return (__m256i)_mm512_cvtneps_pbh(value); }

#define KVBATON_DOT_PAIRS
#include "kernels.h"
#undef KVBATON_DOT_PAIRS

}  // namespace kvbaton::avx512_bf16::dot

namespace kvbaton::avx512_bf16::fused {

constexpr int kLanes = 16, kTileRows = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
KVBATON_INLINE Floats round_to_bf16(Floats value) {
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(value)),16));
}

#define KVBATON_FUSED_PAIRS
#include "kernels.h"

}  // namespace kvbaton::avx512_bf16::fused
KVBATON_END_TARGET

namespace kvbaton::avx512_bf16 {

static bool prefers_fused() {
  if (const char* variant = std::getenv("KVBATON_BF16_VARIANT")) return std::strcmp(variant, "fused") == 0;
  __builtin_cpu_init();
  return __builtin_cpu_is("intel");
}

}  // namespace kvbaton::avx512_bf16

const kvbaton::Path kvbaton::avx512_bf16_path = {
    "avx512_bf16", avx512_bf16::dot::kLanes,
    avx512_bf16::prefers_fused() ? avx512_bf16::fused::execute : avx512_bf16::dot::execute};
#endif
