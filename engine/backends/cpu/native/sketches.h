// The sketches of kv/sparse.py: how they are made, and the best score that a query has in one.
//
// A layer's are [block][KV head], and each is, with its dims padded to a multiple of 64 and its tokens to one of 16:
//
//   levels   [dim] in words: the lowest level over the step, both in bfloat16. A code stands for lowest + code * step
//   codes    [kLanes tokens][4 quads][token] in words. Each byte has a code of each quad, the first in its low bits
//
// A *quad* is four dims that lie kLanes apart, so that four vectors of a query round to one vector of quads of bytes.

constexpr int kSketchDims = 64, kSketchTokens = 16;

typedef int16_t SignedShorts __attribute__((vector_size(sizeof(Words))));

// In each short, the sum of the products of its two unsigned bytes with two signed ones.
KVBATON_INLINE SignedShorts dot_bytes(Words unsigned_bytes, Words signed_bytes) {
#ifdef KVBATON_AVX
  SignedShorts sums;
  asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
#else
  const SignedShorts left = SignedShorts(unsigned_bytes), right = SignedShorts(signed_bytes);
  return (left & 0xff) * (SignedShorts(Shorts(right) << 8) >> 8) + (left >> 8) * (right >> 8);
#endif
}

class Sketches {
 public:
  Sketches(const Op& op, const Blocks& blocks)
      : blocks_(blocks),
        data_(op.sketches),
        num_kv_heads_(op.attention.num_kv_heads),
        num_dims_(round_up(op.attention.head_dim, kSketchDims)),
        num_bytes_(num_dims_ * (sizeof(uint32_t) + round_up(blocks.block_size, kSketchTokens) / 4)) {}

  int num_dims() const { return num_dims_; }

  // `stored` is that head's part of the block.
  void make(size_t block, int kv_head, const Bf16* stored) const {
    uint32_t* levels = levels_of(block, kv_head);
    std::memset(levels, 0, num_bytes_);
    for (int dim = 0; dim < blocks_.shape.num_dims; ++dim) {
      Floats highs = keys_at(stored, 0, dim), negated_lows = -highs;
      for (int token = kLanes; token < blocks_.block_size; token += kLanes) {
        const Floats keys = keys_at(stored, token, dim);
        highs = larger(highs, keys), negated_lows = larger(negated_lows, -keys);
      }
      const float low = -largest_lane(negated_lows), quarter = (largest_lane(highs) - low) / 4;
      levels[dim] = uint32_t(narrow(splat(low + quarter / 2))[0]) << 16 | narrow(splat(quarter))[0];
      const int quad = dim / (4 * kLanes) * kLanes + dim % kLanes, byte = dim / kLanes % 4;
      for (int token = 0; token < blocks_.block_size; token += kLanes) {
        const Words codes = truncate(at_most((keys_at(stored, token, dim) - low) / std::max(quarter, 1e-30f), 3)) & 3;
        uint32_t* words = codes_of(levels, token, quad - quad % 4);
        store(words, load<Words>(words) | codes << (8 * byte + 2 * (quad % 4)));
      }
    }
  }

  void prefetch_one(size_t block, int kv_head) const {
    for (size_t byte = 0; byte < num_bytes_; byte += 64) prefetch(uintptr_t(levels_of(block, kv_head)) + byte);
  }

  // `query` is padded with zeros to num_dims(). What it makes of the steps is rounded to 8 bits.
  KVBATON_INLINE float best_score(size_t block, int kv_head, const float* query) const {
    uint32_t* levels = levels_of(block, kv_head);
    Floats of_lowest{}, peaks = splat(1e-30f), of_steps[kMaxHeadDim / kLanes];
    for (int dim = 0; dim < num_dims_; dim += kLanes) {
      const Words level = load<Words>(levels + dim);
      of_lowest = fma(load<Floats>(query + dim), Floats(level & 0xffff0000), of_lowest);
      of_steps[dim / kLanes] = load<Floats>(query + dim) * Floats(level << 16);
      peaks = larger(peaks, magnitude(of_steps[dim / kLanes]));
    }
    const float peak = largest_lane(peaks);
    const Floats inverse = splat(127 / peak);
    uint32_t quads[kMaxHeadDim / 4];
    for (int quad = 0; quad < num_dims_ / 4; quad += kLanes) {
      Words bytes{};
      KVBATON_UNROLL for (int byte = 0; byte < 4; ++byte)  // the sum has the nearest integer in its low bits
        bytes |= (Words(fma(of_steps[4 * quad / kLanes + byte], inverse, splat(12582912.0f))) & 0xff) << 8 * byte;
      store(quads + quad, bytes);
    }
    Floats best = splat(-std::numeric_limits<float>::infinity());
    for (int token = 0; token < blocks_.block_size; token += kLanes) {
      Words sums{};
      for (int first = 0; first < num_dims_ / 4; first += kSketchDims / 4) {
        SignedShorts pairs{};  // at most 16 * 2 * 3 * 127
        KVBATON_UNROLL for (int quad = 0; quad < kSketchDims / 4; ++quad) {
          const Words words = load<Words>(codes_of(levels, token, first + quad - quad % 4));
          pairs += dot_bytes(words >> 2 * (quad % 4) & 0x03030303, Words{} + quads[first + quad]);
        }
        sums += dot_shorts(Words(pairs), Words{} + 0x00010001);
      }
      best = larger(best, to_floats(sums));
    }
    return sum_of_lanes(of_lowest) + largest_lane(best) * (peak * (1.0f / 127));
  }

 private:
  uint32_t* levels_of(size_t block, int kv_head) const {
    return reinterpret_cast<uint32_t*>(data_ + (block * num_kv_heads_ + kv_head) * num_bytes_);
  }

  // `token` is a multiple of kLanes, and `quad` of 4.
  uint32_t* codes_of(uint32_t* levels, size_t token, size_t quad) const {
    return levels + num_dims_ + token * (num_dims_ / 16) + quad / 4 * kLanes;
  }

  // One dim of kLanes tokens. Past the block's end, its last token is repeated.
  KVBATON_INLINE Floats keys_at(const Bf16* stored, int first, int dim) const {
    if (blocks_.in_place) {
      const Words pairs = load<Words>(stored + first * blocks_.token_elements + blocks_.shape.key(0, dim - dim % 2));
      return Floats(dim % 2 ? pairs & 0xffff0000 : pairs << 16);
    }
    float keys[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      keys[lane] = widen(stored[std::min(first + lane, blocks_.block_size - 1) * blocks_.token_elements + dim]);
    return load<Floats>(keys);
  }

  const Blocks& blocks_;
  uint8_t* const data_;
  const int num_kv_heads_, num_dims_;
  const size_t num_bytes_;
};

inline void sketch(Engine& engine, const Op& op) {
  const std::vector<int32_t>& unsketched = engine.batch.unsketched;
  const Blocks blocks(engine.pool, engine.batch, op);
  const Sketches sketches(op, blocks);
  const Disk disk(engine, blocks);
  const size_t layer_elements = op.attention.num_kv_heads * blocks.head_elements;
  for (const int32_t block : unsketched)
    if (disk.has(block)) disk.announce(blocks.head_of(block, 0), layer_elements);
  engine.reserve_scratch(layer_elements * sizeof(Bf16));
  engine.threads.run(int(unsketched.size()), [&](int task, int thread) {
    const Bf16* stored = blocks.head_of(unsketched[task], 0);
    if (disk.has(unsketched[task])) {
      Bf16* staging = reinterpret_cast<Bf16*>(engine.scratch[thread].lines.data());
      disk.read(staging, stored, layer_elements);
      stored = staging;
    }
    for (int head = 0; head < op.attention.num_kv_heads; ++head)
      sketches.make(unsketched[task], head, stored + head * blocks.head_elements);
  });
}
