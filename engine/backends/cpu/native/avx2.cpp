// The kernels for AVX2. Weights and KV are widened to float32 in registers.
#include "engine.h"

#if defined(__x86_64__)
#define KVBATON_AVX
KVBATON_TARGET("avx2,fma")
namespace kvbaton::avx2 {

constexpr int kLanes = 8, kTileRows = 6;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "kernels.h"

}  // namespace kvbaton::avx2
KVBATON_END_TARGET

const kvbaton::Path kvbaton::avx2_path = {"avx2", avx2::kLanes, avx2::execute};
#endif
