// The kernels for any machine, on the 128-bit vectors that the compiler has by default, such as SSE2 or NEON.
#include "engine.h"

namespace kvbaton::portable {

constexpr int kLanes = 4;
typedef float Floats __attribute__((vector_size(4 * kLanes)));

#if defined(__aarch64__)
constexpr int kTileRows = 8;
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kTileRows = 4;
KVBATON_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

#include "kernels.h"

}  // namespace kvbaton::portable

const kvbaton::Path kvbaton::portable_path = {"portable", portable::kLanes, portable::execute};
