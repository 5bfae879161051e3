// What a tile of attention's rows does with one span of keys: two products, and a running softmax between them.

constexpr int kSpan = 256;
constexpr int kSpanStrips = kSpan / kLanes;
constexpr int kStripsAhead = 64 / kLanes;       // how far ahead of being read a strip is prefetched
constexpr int kScoreStride = kSpan + kPanel;    // an odd last strip still fills a whole tile
constexpr int kQueryStride = kMaxHeadDim + 32;  // not a power of two, which would put all rows in the same cache sets

// Keys, by their offset in a span.
struct Range {
  int first = kSpan, end = 0;

  bool empty() const { return first >= end; }
  int first_strip() const { return first / kLanes; }
  int end_strip() const { return ceil_div(end, kLanes); }
  void include(Range other) {
    if (!other.empty()) first = std::min(first, other.first), end = std::max(end, other.end);
  }
};

struct Strips {
  // Valid only for the range being attended to. If they are cold, the strips that will be read next follow it.
  const Bf16* at[kSpanStrips + kStripsAhead];
  int num_dims;
  int num_value_dims;  // the first of those, which are all that Mix sums
  bool adds = false;  // to the scores that are there
};

// scores = queries x keys. The first tile to read the pool's strips is `cold`, and prefetches the keys ahead of it.
template <int Rows>
struct Score {
  __attribute__((noinline)) static void run(const Operand* queries, const Strips& strips, Range range, bool cold,
                                            float* scores) {
    [[maybe_unused]] const ProductMode mode;
    const int last = range.end_strip() - 1, num_dims = strips.num_dims;
    for (int strip = range.first_strip(); strip <= last; strip += 2) {
      const int second = std::min(strip + 1, last), lead = cold ? kStripsAhead : 0;
      const Bf16 *low = strips.at[strip], *high = strips.at[second];
      const Bf16 *next_low = strips.at[strip + lead], *next_high = strips.at[second + lead];
      Tile<Rows> tile;
      tile.clear();
      if (strips.adds) tile.restore(scores + strip * kLanes, kScoreStride);
      KVBATON_PRAGMA(GCC unroll 1)
      for (int dim = 0; dim < num_dims; dim += 2) {
        const size_t offset = size_t(dim) * kLanes;
        if (cold) {
          prefetch(uintptr_t(next_low + offset));
          prefetch(uintptr_t(next_high + offset));
        }
        tile.template add_pair<kQueryStride>(queries + dim, low + offset, high + offset);
      }
      tile.save(scores + strip * kLanes, kScoreStride);
    }
  }
};

// sums += weights x values. A `cold` tile prefetches the values ahead of it, so memory is busy during both products.
template <int Rows>
struct Mix {
  __attribute__((noinline)) static void run(const Operand* weights, const Strips& strips, Range range, bool cold,
                                            float* sums, int sums_stride) {
    [[maybe_unused]] const ProductMode mode;
    const int num_dims = strips.num_dims;
    for (int dim = 0; dim < strips.num_value_dims; dim += kPanel) {
      const int high = dim + kLanes < num_dims ? kPanel : 0;  // an odd last vector is summed twice, into padding
      Tile<Rows> tile;
      tile.restore(sums + dim, sums_stride);
      for (int strip = range.first_strip(); strip < range.end_strip(); ++strip) {
        const Bf16* values = strips.at[strip] + kLanes * num_dims + 2 * dim;
        const Operand *left = weights + strip * kLanes, *end = weights + std::min(range.end, (strip + 1) * kLanes);
        const uintptr_t lead = cold ? uintptr_t(strips.at[strip + kStripsAhead]) - uintptr_t(strips.at[strip]) : 0;
        KVBATON_PRAGMA(GCC unroll 1)
        for (; left < end; left += 2, values += 2 * num_dims) {
          if (cold) prefetch_pair(uintptr_t(values) + lead);
          tile.template add_pair<kScoreStride>(left, values, values + high);
        }
      }
      tile.save(sums + dim, sums_stride);
    }
  }
};

// The same as store_operands(), for numbers from 0 to 1 that are not subnormal.
KVBATON_INLINE void store_weights(Operand* to, Floats weights) {
#ifdef KVBATON_FUSED_PAIRS
  // Adding 2^16 times a number's leading bit rounds off its last 16 bits, and taking that away again is exact.
  const Floats leading = Floats(Words(weights) & 0x7f800000);
  store(to, fma(leading, splat(-65536.0f), fma(leading, splat(65536.0f), weights)));
#else
  store_operands(to, weights);
#endif
}

// One row's running softmax, in base 2. Its two steps are apart so that the slow first ones of a tile's rows overlap.
struct Softmax {
  Floats total;  // each lane sums its own keys
  float peak;
  float first_extra;  // for quantized KV: what position 0's own center adds to its score

  // Masks the scores of `all` that are outside `seen`, and takes in their peak. Returns the factor for earlier sums.
  KVBATON_INLINE float rescale(float* scores, Range all, Range seen) {
    const int first = all.first_strip() * kLanes, end = all.end_strip() * kLanes;
    if (seen.empty()) seen = {end, end};
    std::fill(scores + first, scores + seen.first, -std::numeric_limits<float>::infinity());
    std::fill(scores + seen.end, scores + end, -std::numeric_limits<float>::infinity());
    Floats peaks = splat(peak);
    for (int key = first; key < end; key += kLanes) peaks = larger(peaks, load<Floats>(scores + key));
    const float new_peak = largest_lane(peaks);
    if (new_peak == peak) return 1;
    const Floats decay = power_of_2(splat(peak - new_peak));
    total *= decay, peak = new_peak;
    return decay[0];
  }

  KVBATON_INLINE void weigh(const float* scores, Range all, Operand* weights) {
    Floats sum = total;
    const Floats shift = splat(peak);
    for (int key = all.first_strip() * kLanes; key < all.end_strip() * kLanes; key += kLanes) {
      const Floats weight = power_of_2(load<Floats>(scores + key) - shift);
      store_weights(weights + key, weight);
      sum += weight;
    }
    total = sum;
  }
};
