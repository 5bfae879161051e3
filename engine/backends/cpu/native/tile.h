// The inner loop of every product: a few rows by two vectors of sums, held in registers.
//
// The right side is always bfloat16, stored in pairs along the dimension that is summed over, so that one vector load
// brings two terms for each of kLanes columns. Weights, keys and values are all laid out that way.

constexpr int kPanel = 2 * kLanes;                     // the columns of a tile
constexpr int kPairBytes = 2 * kPanel * sizeof(Bf16);  // what one add_pair reads of the right side

// Held while a product's loop runs. vdpbf16ps takes subnormal inputs and results for zero, so the FMAs that stand in
// for it must too. All other arithmetic must not, so a function that holds this only multiplies, and is never inlined.
struct ProductMode {
#ifdef KVBATON_FUSED_PAIRS
  const uint32_t saved = _mm_getcsr();

  KVBATON_INLINE ProductMode() { set(saved | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  KVBATON_INLINE ~ProductMode() { set(saved); }
  // Unlike the intrinsic, this keeps the loop's loads and stores, and so its arithmetic, on their side.
  static KVBATON_INLINE void set(uint32_t control) { asm volatile("vldmxcsr %0" : : "m"(control) : "memory"); }
#endif
};

template <int Rows>
struct Tile {
  Floats sums[Rows][2];

  KVBATON_INLINE void clear() {
    KVBATON_UNROLL for (int row = 0; row < Rows; ++row) sums[row][0] = sums[row][1] = Floats{};
  }

  KVBATON_INLINE void restore(const float* from, int stride) {
    KVBATON_UNROLL for (int row = 0; row < Rows; ++row) {
      sums[row][0] = load<Floats>(from + row * stride);
      sums[row][1] = load<Floats>(from + row * stride + kLanes);
    }
  }

  KVBATON_INLINE void save(float* to, int stride) const {
    KVBATON_UNROLL for (int row = 0; row < Rows; ++row) {
      store(to + row * stride, sums[row][0]);
      store(to + row * stride + kLanes, sums[row][1]);
    }
  }

  // Adds two terms to every sum. The left side's rows are `Stride` apart; `low` and `high` are the halves of the right.
  template <int Stride>
  KVBATON_INLINE void add_pair(const Operand* left, const Bf16* low, const Bf16* high) {
    const Words pairs[2] = {load<Words>(low), load<Words>(high)};
#if defined(KVBATON_DOT_PAIRS)
    KVBATON_UNROLL for (int row = 0; row < Rows; ++row) {
      const Words pair = Words{} + load<uint32_t>(left + row * Stride);
      sums[row][0] = dot_pairs(sums[row][0], pair, pairs[0]);
      sums[row][1] = dot_pairs(sums[row][1], pair, pairs[1]);
    }
#elif defined(KVBATON_FUSED_PAIRS)  // vdpbf16ps adds the second term first
    add_term<Stride>(left + 1, Floats(pairs[0] & 0xffff0000), Floats(pairs[1] & 0xffff0000));
    add_term<Stride>(left, Floats(pairs[0] << 16), Floats(pairs[1] << 16));
#else
    add_term<Stride>(left, Floats(pairs[0] << 16), Floats(pairs[1] << 16));
    add_term<Stride>(left + 1, Floats(pairs[0] & 0xffff0000), Floats(pairs[1] & 0xffff0000));
#endif
  }

#ifndef KVBATON_DOT_PAIRS
  template <int Stride>
  KVBATON_INLINE void add_term(const float* left, Floats low, Floats high) {
    KVBATON_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats term = splat(left[row * Stride]);
      sums[row][0] = fma(term, low, sums[row][0]);
      sums[row][1] = fma(term, high, sums[row][1]);
    }
  }
#endif
};

// Calls Kernel<rows>::run(arguments...), for a count of rows that is known only at run time.
template <template <int> class Kernel, int Rows = kTileRows, class... Arguments>
KVBATON_INLINE void with_rows(int rows, const Arguments&... arguments) {
  if (rows == Rows) return Kernel<Rows>::run(arguments...);
  if constexpr (Rows > 1) with_rows<Kernel, Rows - 1>(rows, arguments...);
}

// Divides rows evenly among the fewest tiles, since a tile of few rows is slow.
struct Tiling {
  int num_rows, num_tiles;

  explicit Tiling(int num_rows) : num_rows(num_rows), num_tiles(ceil_div(num_rows, kTileRows)) {}
  int start(int tile) const { return tile * num_rows / num_tiles; }
  int size(int tile) const { return start(tile + 1) - start(tile); }
};

enum class Cache { first = 3, second = 2 };  // as __builtin_prefetch numbers them

// Asks for a line to be brought as far as that level of cache. Any address is safe.
template <Cache Level = Cache::second>
KVBATON_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, int(Level));
}

template <Cache Level = Cache::second>
KVBATON_INLINE void prefetch_pair(uintptr_t address) {
  KVBATON_UNROLL for (int line = 0; line < kPairBytes; line += 64) prefetch<Level>(address + line);
}
