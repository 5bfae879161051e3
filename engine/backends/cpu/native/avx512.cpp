// The kernels for AVX-512 without its bfloat16 instructions. Weights and KV are widened to float32 in registers.
#include "engine.h"

#if defined(__x86_64__)
#define KVBATON_AVX
KVBATON_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace kvbaton::avx512 {

constexpr int kLanes = 16, kTileRows = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
// Given the intrinsic, GCC also picks forms that overwrite a factor, and then copies and spills in a tile's loop.
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

#include "kernels.h"

}  // namespace kvbaton::avx512
KVBATON_END_TARGET

const kvbaton::Path kvbaton::avx512_path = {"avx512", avx512::kLanes, avx512::execute};
#endif
