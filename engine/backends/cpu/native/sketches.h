// The sketches of kv/sparse.py: how they are made, and the best score that a query has in one.
//
// A layer's are [block][KV head], and each is, with its dims and tokens padded to multiples of kWordDims:
//
//   lowest, step   [dim] in bfloat16. A code stands for lowest + code * step
//   codes          [kLanes tokens][kWordDims dims][token] in words. Byte b has dims b, b + 4 and so on, from bit 0 up

constexpr int kWordDims = 16;

typedef int16_t SignedShorts __attribute__((vector_size(sizeof(Words))));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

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

KVBATON_INLINE Floats widened(const Bf16* from) {
  return Floats(__builtin_convertvector(load<Halves>(from), Words) << 16);
}

class Sketches {
 public:
  Sketches(const Op& op, const Blocks& blocks)
      : blocks_(blocks),
        data_(op.sketches),
        num_kv_heads_(op.attention.num_kv_heads),
        num_dims_(round_up(op.attention.head_dim, kWordDims)),
        num_bytes_(num_dims_ * (2 * sizeof(Bf16) + round_up(blocks.block_size, kWordDims) / 4)) {}

  int num_dims() const { return num_dims_; }

  // `stored` is that head's part of the block.
  void make(size_t block, int kv_head, const Bf16* stored) const {
    Bf16 *lowest = levels(block, kv_head), *step = lowest + num_dims_;
    std::fill_n(reinterpret_cast<uint8_t*>(lowest), num_bytes_, 0);
    for (int dim = 0; dim < blocks_.shape.num_dims; ++dim) {
      Floats highs = keys_at(stored, 0, dim), negated_lows = -highs;
      for (int token = kLanes; token < blocks_.block_size; token += kLanes) {
        const Floats keys = keys_at(stored, token, dim);
        highs = larger(highs, keys), negated_lows = larger(negated_lows, -keys);
      }
      const float low = -largest_lane(negated_lows), quarter = (largest_lane(highs) - low) / 4;
      lowest[dim] = narrow(splat(low + quarter / 2))[0], step[dim] = narrow(splat(quarter))[0];
      for (int token = 0; token < blocks_.block_size; token += kLanes) {
        const Words codes = truncate(at_most((keys_at(stored, token, dim) - low) / std::max(quarter, 1e-30f), 3)) & 3;
        uint8_t* words = words_at(lowest, token, dim / kWordDims * kWordDims);
        store(words, load<Words>(words) | codes << (dim % 4 * 8 + dim % kWordDims / 4 * 2));
      }
    }
  }

  void prefetch_one(size_t block, int kv_head) const {
    for (size_t byte = 0; byte < num_bytes_; byte += 64) prefetch(uintptr_t(levels(block, kv_head)) + byte);
  }

  // `query` is padded with zeros to num_dims(). What it makes of the steps is rounded to 8 bits.
  KVBATON_INLINE float best_score(size_t block, int kv_head, const float* query) const {
    Bf16 *lowest = levels(block, kv_head), *step = lowest + num_dims_;
    Floats of_lowest{}, peaks = splat(1e-30f);
    for (int dim = 0; dim < num_dims_; dim += kLanes) {
      of_lowest = fma(load<Floats>(query + dim), widened(lowest + dim), of_lowest);
      peaks = larger(peaks, magnitude(load<Floats>(query + dim) * widened(step + dim)));
    }
    const float unit = largest_lane(peaks) / 127, inverse = 1 / unit;
    int8_t rounded[kMaxHeadDim];
    for (int dim = 0; dim < num_dims_; dim += kLanes) {
      const Floats shifted = load<Floats>(query + dim) * widened(step + dim) * inverse + 12582912.0f;
      store(rounded + dim, __builtin_convertvector(Integers(shifted), Bytes));  // the low bits are the nearest integer
    }
    Floats best = splat(-std::numeric_limits<float>::infinity());
    for (int token = 0; token < blocks_.block_size; token += kLanes) {
      Words sums{};
      for (int dim = 0; dim < num_dims_; dim += kWordDims) {
        const Words words = load<Words>(words_at(lowest, token, dim));
        SignedShorts pairs{};
        KVBATON_UNROLL for (int plane = 0; plane < 4; ++plane)
          pairs += dot_bytes(words >> 2 * plane & 0x03030303, Words{} + load<uint32_t>(rounded + dim + 4 * plane));
        sums += dot_shorts(Words(pairs), Words{} + 0x00010001);
      }
      best = larger(best, to_floats(sums));
    }
    return sum_of_lanes(of_lowest) + unit * largest_lane(best);
  }

 private:
  Bf16* levels(size_t block, int kv_head) const {
    return reinterpret_cast<Bf16*>(data_ + (block * num_kv_heads_ + kv_head) * num_bytes_);
  }

  uint8_t* words_at(Bf16* levels, int token, int dim) const {
    return reinterpret_cast<uint8_t*>(levels + 2 * num_dims_) + (token * num_dims_ + dim * kLanes) / 4;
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
