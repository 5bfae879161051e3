// Arithmetic on one path's vectors, in the vector extensions that GCC and Clang share.

typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));  // as data, each is a pair of bfloat16
typedef int32_t Integers __attribute__((vector_size(sizeof(Floats))));
typedef Bf16 Halves __attribute__((vector_size(sizeof(Floats) / 2)));

// The left side of a product: activations, queries and attention weights.
#ifdef KVBATON_DOT_PAIRS
using Operand = Bf16;
#else
using Operand = float;
#endif

constexpr float kLog2E = 1.4426950408889634f;

template <class Value>
KVBATON_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
KVBATON_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `count` floats, which may be none or more than a vector. The other lanes are zero.
KVBATON_INLINE Floats load_first(const float* from, int count) {
  if (count >= kLanes) return load<Floats>(from);
  float lanes[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = from[lane];
  return load<Floats>(lanes);
}

KVBATON_INLINE void store_first(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

#ifdef KVBATON_FUSED_PAIRS
// As vcvtneps2bf16 rounds: to the nearest, ties to even, a subnormal to zero, and a NaN to a quiet one.
KVBATON_INLINE Floats round_to_bf16(Floats value) {
  const Words bits = Words(value), nearest = bits + 0x7fff + (bits >> 16 & 1);
  const Words flushed = (bits & 0x7f800000) == 0 ? bits & 0x80000000 : nearest;
  return Floats((value != value ? bits | 0x400000 : flushed) & 0xffff0000);
}
#endif

KVBATON_INLINE void store_operands(Operand* to, Floats value) {
#if defined(KVBATON_DOT_PAIRS)
  store(to, to_bf16(value));
#elif defined(KVBATON_FUSED_PAIRS)
  store(to, round_to_bf16(value));
#else
  store(to, value);
#endif
}

KVBATON_INLINE Floats splat(float value) { return value - Floats{}; }  // unlike adding zero, this compiles to nothing
KVBATON_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
KVBATON_INLINE Floats magnitude(Floats value) { return Floats(Words(value) & 0x7fffffff); }
KVBATON_INLINE Floats to_floats(Words value) { return __builtin_convertvector(Integers(value), Floats); }

KVBATON_INLINE float sum_of_lanes(Floats value) {
  float lanes[kLanes];
  store(lanes, value);
  KVBATON_UNROLL for (int half = kLanes / 2; half > 0; half /= 2)
    KVBATON_UNROLL for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  return lanes[0];
}

KVBATON_INLINE float largest_lane(Floats value) {
  typedef float Quad __attribute__((vector_size(16)));  // the compiler would take the lanes one by one
  const auto pick = [](auto a, auto b) { return a > b ? a : b; };
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  KVBATON_UNROLL for (int half = kLanes / 8; half > 0; half /= 2)
    KVBATON_UNROLL for (int quad = 0; quad < half; ++quad) quads[quad] = pick(quads[quad], quads[quad + half]);
  return pick(pick(quads[0][0], quads[0][2]), pick(quads[0][1], quads[0][3]));
}

KVBATON_INLINE float widen(Bf16 value) {
  const uint32_t bits = uint32_t(value) << 16;
  return load<float>(&bits);
}

// To the nearest, ties to even.
KVBATON_INLINE Halves narrow(Floats value) {
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value != value ? Words{} + 0x7fc0 : rounded, Halves);
}

// 2 to the x, for x below 127, within 4e-6. It is exactly 1 at 0, and exactly 0 below -64, which makes a masked key
// add nothing and keeps slow subnormal numbers out of the sums.
KVBATON_INLINE Floats power_of_2(Floats x) {
  const Floats shifted = x + 12582912.0f;  // 1.5 * 2^23, which leaves the nearest integer in the low bits
  const Floats fraction = x - (shifted - 12582912.0f);
  Floats power = fma(splat(0.00958285f), fraction, splat(0.05590642f));
  power = fma(power, fraction, splat(0.24024099f));
  power = fma(power, fraction, splat(0.69312419f));
  power = fma(power, fraction, splat(1.0f));
  return x < -64.0f ? Floats{} : Floats(Words(power) + (Words(shifted) << 23));
}

KVBATON_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }

// 1 / sigmoid(x).
KVBATON_INLINE Floats inverse_sigmoid(Floats x) { return 1.0f + power_of_2(at_most(x * -kLog2E, 64.0f)); }

KVBATON_INLINE Floats gated(const Gate& gate, Floats gates, Floats ups) {
  gates = at_most(gates, gate.limit);
  ups = -at_most(-at_most(ups, gate.limit), gate.limit);
  return gates / inverse_sigmoid(gates * (gate.slope + gate.cubic * gates * gates)) * (ups + gate.up_offset);
}

// What RMS normalization multiplies by.
inline float inverse_rms(const float* x, int size, float eps) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats part = load_first(x + i, size - i);
    squares = fma(part, part, squares);
  }
  return 1.0f / std::sqrt(sum_of_lanes(squares) / size + eps);
}

// In place. Without a weight, it only brings the root mean square to 1.
inline void normalize(float* x, int size, const float* weight, float eps) {
  const float scale = inverse_rms(x, size, eps);
  for (int i = 0; i < size; i += kLanes) {
    Floats part = load_first(x + i, size - i) * scale;
    if (weight) part *= load_first(weight + i, size - i);
    store_first(x + i, part, size - i);
  }
}
