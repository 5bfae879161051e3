// The kernels for AVX-512-BF16. Both sides of a product are bfloat16, and sums are float32.
#include "engine.h"

#if defined(__x86_64__)
KVBATON_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")
namespace kvbaton::avx512_bf16 {

constexpr int kLanes = 16, kTileRows = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#define KVBATON_DOT_PAIRS
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

#ifndef KVBATON_EMULATE_BF16
KVBATON_INLINE Floats dot_pairs(Floats sums, Words a, Words b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
KVBATON_INLINE __m256i to_bf16(Floats value) { return (__m256i)_mm512_cvtneps_pbh(value); }
#else
// The two instructions in plain AVX-512, to test this path on a machine that lacks them. Subnormals are not flushed.
KVBATON_INLINE Floats dot_pairs(Floats sums, Words a, Words b) {
  return fma(Floats(a << 16), Floats(b << 16), fma(Floats(a & 0xffff0000), Floats(b & 0xffff0000), sums));
}
KVBATON_INLINE __m256i to_bf16(Floats value) {
  const Words bits = Words(value);
  return _mm512_maskz_cvtepi32_epi16(0xffff, __m512i((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
#endif

#include "kernels.h"

}  // namespace kvbaton::avx512_bf16
KVBATON_END_TARGET

const kvbaton::Path kvbaton::avx512_bf16_path = {"avx512_bf16", avx512_bf16::kLanes, avx512_bf16::execute};
#endif
