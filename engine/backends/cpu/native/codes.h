// Quantized KV: the steps of backends/codec.py, and the layout of codes in a strip.
//
// A vector's codes take `width` bytes, and dim d is in byte d % width, the first `width` dims in the lowest bits.
// A strip has kLanes tokens, laid out so that one load and some shifts give pairs as attention wants them:
//
//   keys    [4 bytes][token][4]
//   values  [4 tokens][byte][4]
//   scales  [token][key's, value's] in bfloat16
//
// No byte has two tokens, so threads may write them side by side. If the block size is not a multiple of kLanes, a
// strip is a single token's key, value and scales.

struct CodeShape {
  int num_tokens, width;

  int num_bytes() const { return num_tokens * (2 * width + 4); }
  int key(int token, int byte) const { return (byte / 4 * num_tokens + token) * 4 + byte % 4; }
  int value(int token, int byte) const {
    return num_tokens * width + (num_tokens == 1 ? byte : (token / 4 * width + byte) * 4 + token % 4);
  }
  int scales(int token) const { return 2 * num_tokens * width + 4 * token; }
};

// One KV head's part of `Codec.statistics`.
struct Statistics {
  const float *first_center, *center, *gains;

  Statistics(const Op& op, int head, int head_dim)
      : first_center(op.statistics + 3 * head * head_dim), center(first_center + head_dim), gains(center + head_dim) {}
};

KVBATON_INLINE Words truncate(Floats value) { return Words(__builtin_convertvector(value, Integers)); }

// A format gives -1 and 1 its extreme codes. Every code has a finite level.
template <int Bits>
struct IntegerFormat {
  static constexpr int kBits = Bits;
  static constexpr float kTop = (1 << Bits) - 1;

  static KVBATON_INLINE Words round(Floats unit) {
    const Floats code = larger(unit * (kTop / 2) + (kTop + 1) / 2, Floats{});
    return truncate(code < kTop ? code : splat(kTop));
  }
  static KVBATON_INLINE Floats level(Words code) { return to_floats(code) - kTop / 2; }
};

// E4M3. Its exponent's bias is 120 less than a float's, and below 2^-6 it counts in steps of 2^-9.
struct Fp8Format {
  static constexpr int kBits = 8;

  static KVBATON_INLINE Words round(Floats unit) {
    const Floats size = magnitude(unit) * 448.0f;
    const Words normal = ((Words(size) + 0x80000) >> 20) - (120 << 3);
    return (size < 0.015625f ? truncate(size * 512.0f + 0.5f) : normal) | (Words(unit) >> 24 & 0x80);
  }
  static KVBATON_INLINE Floats level(Words code) {
    const Floats normal = Floats(((code & 0x7f) << 20) + (120 << 23));
    const Floats size = normal < 0.015625f ? normal + normal - 0.015625f : normal;
    return Floats(Words(size) | (code & 0x80) << 24);
  }
};

#define KVBATON_FOR_FORMAT(coding, function)         \
  ((coding).floating    ? function<Fp8Format>        \
   : (coding).bits == 8 ? function<IntegerFormat<8>> \
   : (coding).bits == 4 ? function<IntegerFormat<4>> \
                        : function<IntegerFormat<2>>)

inline void hadamard(const Coding& coding, float* head, int head_dim) {
  const int size = coding.hadamard_size, half = size / 2;
  const float scale = 1.0f / std::sqrt(float(size));
  for (float* piece = head; piece < head + head_dim; piece += size) {
    float other[kMaxHeadDim], *from = piece, *to = other;
    for (int stage = 1; stage < size; stage *= 2, std::swap(from, to)) {
      for (int i = 0; i < half; ++i) to[i] = from[2 * i] + from[2 * i + 1];
      for (int i = 0; i < half; ++i) to[half + i] = from[2 * i] - from[2 * i + 1];
    }
    for (int i = 0; i < size; ++i) piece[i] = from[i] * scale;
  }
}

// Packs the codes of x into `bytes`, and returns its scale.
template <class Format>
Bf16 quantize(const Coding& coding, const float* x, int head_dim, uint8_t* bytes) {
  Floats peaks = splat(1e-30f), squares{};
  for (int dim = 0; dim < head_dim; dim += kLanes) {
    const Floats part = load<Floats>(x + dim);
    peaks = larger(peaks, magnitude(part)), squares = fma(part, part, squares);
  }
  float factor = 1.0f / largest_lane(peaks), best_factor = factor, best_fit = -1, best_length = 1;
  for (int attempt = 0; attempt < coding.num_tries; ++attempt, factor /= coding.ratio) {
    Floats products{}, level_squares{};
    for (int dim = 0; dim < head_dim; dim += kLanes) {
      const Floats part = load<Floats>(x + dim), level = Format::level(Format::round(part * factor));
      products = fma(level, part, products), level_squares = fma(level, level, level_squares);
    }
    const float length = std::max(std::sqrt(sum_of_lanes(level_squares)), 1e-30f);
    if (const float fit = sum_of_lanes(products) / length; fit > best_fit)
      best_fit = fit, best_factor = factor, best_length = length;
  }
  uint32_t codes[kMaxHeadDim];
  for (int dim = 0; dim < head_dim; dim += kLanes) store(codes + dim, Format::round(load<Floats>(x + dim) * best_factor));
  const int width = head_dim * Format::kBits / 8;
  for (int byte = 0; byte < width; ++byte) {
    uint32_t packed = 0;
    for (int plane = 0; plane < 8 / Format::kBits; ++plane) packed |= codes[plane * width + byte] << plane * Format::kBits;
    bytes[byte] = uint8_t(packed);
  }
  return narrow(splat(std::sqrt(sum_of_lanes(squares)) / best_length))[0];
}

inline void put_codes(uint8_t* strip, CodeShape shape, int slot, const uint8_t* token) {
  const CodeShape single{1, shape.width};
  for (int byte = 0; byte < shape.width; byte += 4) std::memcpy(strip + shape.key(slot, byte), token + byte, 4);
  for (int byte = 0; byte < shape.width; ++byte) strip[shape.value(slot, byte)] = token[single.value(0, byte)];
  std::memcpy(strip + shape.scales(slot), token + single.scales(0), 4);
}

// Bytes 2 * half and 2 * half + 1 of each word, as a pair of bfloat16.
template <class Format>
KVBATON_INLINE Words widen_pair(Words words, int half, int plane, Floats low_scale, Floats high_scale) {
  constexpr uint32_t kMask = (1 << Format::kBits) - 1;
  const int shift = 16 * half + plane * Format::kBits;
  const Words low = Words(Format::level(words >> shift & kMask) * low_scale);
  const Words high = Words(Format::level(words >> (shift + 8) & kMask) * high_scale);
  return (low + 0x8000) >> 16 | ((high + 0x8000) & 0xffff0000);
}

// Turns a full strip of codes into one of bfloat16. The values past `num_tokens`, whose scales may be NaN, become zero.
template <class Format>
void widen_strip(const uint8_t* strip, int head_dim, int num_tokens, Bf16* keys) {
  constexpr int kPlanes = 8 / Format::kBits;
  const CodeShape shape{kLanes, head_dim / kPlanes};
  const Words scales = load<Words>(strip + shape.scales(0));
  const Floats key_scales = Floats(scales << 16);
  for (int byte = 0; byte < shape.width; byte += 4) {
    const Words words = load<Words>(strip + shape.key(0, byte));
    KVBATON_UNROLL for (int pair = 0; pair < 2 * kPlanes; ++pair)
      store(keys + (pair / 2 * shape.width + byte + pair % 2 * 2) * kLanes,
            widen_pair<Format>(words, pair % 2, pair / 2, key_scales, key_scales));
  }
  float value_scales[kLanes];
  store(value_scales, scales & 0xffff0000);
  for (int token = num_tokens; token < kLanes; ++token) value_scales[token] = 0;
  for (int token = 0; token < kLanes; token += 4) {
    const Floats own[4] = {splat(value_scales[token]), splat(value_scales[token + 1]), splat(value_scales[token + 2]),
                           splat(value_scales[token + 3])};
    for (int byte = 0; byte < shape.width; byte += kLanes) {
      const Words words = load<Words>(strip + shape.value(token, byte));  // at worst it runs into the scales
      KVBATON_UNROLL for (int pair = 0; pair < 2 * kPlanes; ++pair) {
        const int half = pair % 2, plane = pair / 2;
        const Words wide = widen_pair<Format>(words, half, plane, own[2 * half], own[2 * half + 1]);
        Bf16* values = keys + (kLanes + token + 2 * half) * head_dim + 2 * (plane * shape.width + byte);
        store_first(reinterpret_cast<float*>(values), Floats(wide), shape.width - byte);
      }
    }
  }
}
