// The kernels for AVX-512-BF16. Both sides of a product are bfloat16, and sums are float32.
//
// There are two variants, with the same bits. `dot` uses vdpbf16ps. `fused` does what that instruction is specified to
// do, with two float32 FMAs, which Intel's cores finish in half the time.
#include <cstdlib>

#include "engine.h"

#if defined(__x86_64__)
#define KVBATON_AVX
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
KVBATON_END_TARGET

KVBATON_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace kvbaton::avx512_bf16::fused {

constexpr int kLanes = 16, kTileRows = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) {  // avx512.cpp says why this is no intrinsic
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

#define KVBATON_FUSED_PAIRS
#include "kernels.h"
#undef KVBATON_FUSED_PAIRS

}  // namespace kvbaton::avx512_bf16::fused
KVBATON_END_TARGET

namespace kvbaton::avx512_bf16 {

// It is asked once, as the module loads. The variable lets tests and benchmarks compare the variants on one machine.
static bool uses_dot() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx512bf16")) return false;  // in a build with KVBATON_EMULATE_BF16
  const char* asked = std::getenv("KVBATON_BF16_VARIANT");
  if (asked && std::strcmp(asked, "dot") == 0) return true;
  if (asked && std::strcmp(asked, "fused") == 0) return false;
  return !__builtin_cpu_is("intel");
}

}  // namespace kvbaton::avx512_bf16

const kvbaton::Path kvbaton::avx512_bf16_path = {
    "avx512_bf16", avx512_bf16::dot::kLanes,
    avx512_bf16::uses_dot() ? avx512_bf16::dot::execute : avx512_bf16::fused::execute};
#endif
