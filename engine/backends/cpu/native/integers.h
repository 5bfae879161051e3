// The product of weights whose levels are integers, which FP4's are once doubled.
//
// Each chunk of a row is rounded to 8 bits with a scale of its own, so it depends on no other row. A chunk's dot product
// is exact, whichever instructions find it, and chunks are then scaled and added in order by one expression.

typedef uint16_t Shorts __attribute__((vector_size(sizeof(Words))));

// In each word, the sum of the products of its two signed halves.
KVBATON_INLINE Words dot_shorts(Words a, Words b) {
#if defined(KVBATON_AVX)
  Words sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__x86_64__)
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
#else
  return Words((Integers(a << 16) >> 16) * (Integers(b << 16) >> 16) + (Integers(a) >> 16) * (Integers(b) >> 16));
#endif
}

// The ways to multiply a quad of unsigned weights by four signed inputs. One with two phases takes the even inputs and
// then the odd ones, in 16 bits. One with an offset takes that off each weight first.
struct ShortDot {
  static constexpr int kPhases = 2, kOffset = 0;
  static KVBATON_INLINE Words weights(Words quad, int phase) { return phase ? Words(Shorts(quad) >> 8) : quad & 0xff00ff; }
  static KVBATON_INLINE Words add(Words sums, Words weights, Words inputs) {
#ifdef KVBATON_AVX  // apart from their sums, GCC would take all the products first, and run out of registers
    Words pairs;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(weights), "v"(inputs));
    return sums;
#else
    return sums + dot_shorts(weights, inputs);
#endif
  }
  static KVBATON_INLINE Words total(Words sums) { return sums; }
};

#ifdef KVBATON_AVX
// Only for four bits: a chunk's 16 products in each half of a word then come to at most 30,480, and cannot saturate.
struct NibbleDot {
  static constexpr int kPhases = 1, kOffset = 0;
  static KVBATON_INLINE Words weights(Words quad, int) { return quad; }
  static KVBATON_INLINE Words add(Words sums, Words weights, Words inputs) {
    Words pairs;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(weights), "v"(inputs));
    return sums;
  }
  static KVBATON_INLINE Words total(Words sums) { return dot_shorts(sums, Words{} + 0x00010001); }
};

struct VnniDot {
  static constexpr int kPhases = 1, kOffset = 0;
  static KVBATON_INLINE Words weights(Words quad, int) { return quad; }
  static KVBATON_INLINE Words add(Words sums, Words weights, Words inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
  static KVBATON_INLINE Words total(Words sums) { return sums; }
};
#endif

#ifdef __aarch64__
struct SignedDot {
  static constexpr int kPhases = 1, kOffset = 128;
  static KVBATON_INLINE Words weights(Words quad, int) { return quad ^ 0x80808080; }
  static KVBATON_INLINE Words add(Words sums, Words weights, Words inputs) {
    asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(inputs));
    return sums;
  }
  static KVBATON_INLINE Words total(Words sums) { return sums; }
};
#endif

template <class Layout, class Dot>
struct IntegerProduct {
  // A tile is [chunk][kTileRows] of these.
  struct Chunk {
    uint32_t quads[Dot::kPhases][kChunkQuads];
    float scale, sum;  // the sum is of the rounded inputs
  };

  Storage storage;

  size_t tile_bytes() const { return size_t(kTileRows) * (storage.depth / kChunk) * sizeof(Chunk); }
  size_t panel_bytes() const { return Layout::panel_bytes(storage); }
  size_t work_bytes() const { return 0; }
  const char* open(const char* panel, char*) const { return panel; }
  float weight(const char* panel, int column, int input) const { return Layout::weight(storage, panel, column, input); }

  void copy_row(Input input, char* tile, int row) const {
    Chunk* chunk = reinterpret_cast<Chunk*>(tile) + row;
    for (int first = 0, depth = storage.depth; first < depth; first += kChunk, chunk += kTileRows)
      round_chunk(input, first, *chunk);
  }

  static KVBATON_INLINE void round_chunk(const Input& input, int first, Chunk& chunk) {
    Floats parts[kChunk / kLanes], peaks{}, sums{};
    KVBATON_UNROLL for (int part = 0; part < kChunk / kLanes; ++part) {
      parts[part] = input.at(first + part * kLanes);
      peaks = larger(peaks, magnitude(parts[part]));
    }
    const float peak = std::max(largest_lane(peaks), 1e-30f), inverse = 127 / peak;
    uint32_t words[kChunk];
    KVBATON_UNROLL for (int part = 0; part < kChunk / kLanes; ++part) {
      const Floats shifted = parts[part] * inverse + 12582912.0f;  // which leaves the nearest integer in the low bits
      sums += shifted - 12582912.0f;
      store(words + part * kLanes, shifted);
    }
    chunk.scale = peak * (1.0f / 127);
    chunk.sum = sum_of_lanes(sums);
    uint8_t bytes[kChunk];
    std::copy_n(words, kChunk, bytes);
    if constexpr (Dot::kPhases == 1) {
      std::memcpy(chunk.quads, bytes, kChunk);
    } else {
      int16_t pairs[kChunk / 2], phases[2][kChunk / 2];
      std::memcpy(pairs, bytes, kChunk);
      for (int pair = 0; pair < kChunk / 2; ++pair)
        phases[0][pair] = int16_t(pairs[pair] << 8) >> 8, phases[1][pair] = pairs[pair] >> 8;
      std::memcpy(chunk.quads, phases, sizeof phases);
    }
  }

  template <int Rows>
  struct Multiply {
    // While it works it prefetches from `ahead` on, `pace` bytes for each chunk.
    __attribute__((noinline)) static void run(const Chunk* left, const char* panel, int depth, int group_size,
                                              uintptr_t ahead, int pace, float* sums) {
      std::fill_n(sums, Rows * kPanel, 0.0f);
      const char* group = nullptr;
      for (int first = 0, group_end = 0; first < depth; first += kChunk, left += kTileRows, ahead += pace) {
        if (first == group_end) group = panel, panel += kGroupBytes, group_end += group_size;
        for (int line = 0; line < pace; line += 64) prefetch(ahead + line);
        Words dots[Rows][2];
        KVBATON_UNROLL for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = Words{};
        KVBATON_PRAGMA(GCC unroll 1)
        for (int quad = 0; quad < kChunkQuads; ++quad, panel += Layout::kQuadBytes) {
          if (kPrefetchTwice && Rows <= kTileRows / 2)
            KVBATON_UNROLL for (int line = 0; line < Layout::kQuadBytes; line += 64)
              prefetch<Cache::first>(uintptr_t(panel) + kNearAhead + line);
          KVBATON_UNROLL for (int phase = 0; phase < Dot::kPhases; ++phase) {
            const Words low = Dot::weights(Layout::quad(panel, 0), phase);
            const Words high = Dot::weights(Layout::quad(panel, 1), phase);
            KVBATON_UNROLL for (int row = 0; row < Rows; ++row) {
              const Words inputs = Words{} + left[row].quads[phase][quad];
              dots[row][0] = Dot::add(dots[row][0], low, inputs);
              dots[row][1] = Dot::add(dots[row][1], high, inputs);
            }
          }
        }
        asm volatile("" : : : "memory");  // there are no registers to keep `sums` in
        KVBATON_UNROLL for (int half = 0; half < 2; ++half) {
          const Factors factors = Layout::factors(group, half);
          const Floats shifts = float(Dot::kOffset) - factors.zeros;
          KVBATON_UNROLL for (int row = 0; row < Rows; ++row) {
            float* sum = sums + row * kPanel + half * kLanes;
            const Floats centered = fma(shifts, splat(left[row].sum), to_floats(Dot::total(dots[row][half])));
            store(sum, fma(centered, factors.scales * left[row].scale, load<Floats>(sum)));
          }
        }
      }
    }
  };

  // It prefetches as Bf16Product does.
  void multiply(const char* tile, const char* panel, Turn turn, float* sums) const {
    const int num_chunks = storage.depth / kChunk, pace = ceil_div(int(panel_bytes()), num_chunks * turn.num_tiles);
    const size_t lead = turn.num_tiles == 1 ? kStreamAhead : panel_bytes() + turn.tile * pace * num_chunks;
    with_rows<Multiply>(turn.num_rows, reinterpret_cast<const Chunk*>(tile), panel, storage.depth, storage.group_size,
                        uintptr_t(panel) + lead, pace, sums);
  }
};
