// The product of one tile of rows and one panel of bfloat16 weights.
//
// A panel is [pair of inputs][kPanel columns][2], so a thread reads it as one stream. A tile is
// [chunk of inputs][kTileRows][kChunk].

constexpr int kChunk = 32;  // CHUNK of model/formats.py

// A row of a product's left side.
struct Input {
  const float *x, *norm;
  int width;
  float scale;  // of the norm

  // A vector of it, normalized, with zeros past its end.
  KVBATON_INLINE Floats at(int input) const {
    const Floats part = load_first(x + input, width - input);
    return norm ? part * scale * load_first(norm + input, width - input) : part;
  }
};

// Which of a band's tiles is being multiplied.
struct Turn {
  int tile, num_tiles, num_rows;
};

// A few rows are bound by memory. Intel's cores read it faster if each line is prefetched twice, the second time into
// the first-level cache. AVX-512 with float32 operands is what only they run.
constexpr bool kPrefetchTwice = kLanes == 16 && std::is_same_v<Operand, float>;
constexpr int kStreamAhead = kPrefetchTwice ? 8192 : 4096, kNearAhead = 2048;  // bytes

template <int Rows>
struct Multiply {
  // While it works it prefetches from `ahead` on, `pace` bytes for each pair of inputs.
  __attribute__((noinline)) static void run(const Operand* left, const Bf16* panel, int depth, uintptr_t ahead,
                                            int pace, float* sums) {
    [[maybe_unused]] const ProductMode mode;
    Tile<Rows> tile;
    tile.clear();
    for (int chunk = 0; chunk < depth; chunk += kChunk, left += kTileRows * kChunk) {
      KVBATON_PRAGMA(GCC unroll 1)
      for (int input = 0; input < kChunk; input += 2, panel += 2 * kPanel, ahead += pace) {
        prefetch_pair(ahead);
        if (kPrefetchTwice && Rows <= kTileRows / 2) prefetch_pair<Cache::first>(uintptr_t(panel) + kNearAhead);
        tile.template add_pair<kChunk>(left + input, panel, panel + kPanel);
      }
    }
    tile.save(sums, kPanel);
  }
};

// Each format of weights has a class with these members, which is all that linear.h knows of it.
struct Bf16Product {
  Storage storage;

  size_t tile_bytes() const { return size_t(kTileRows) * storage.depth * sizeof(Operand); }
  size_t panel_bytes() const { return size_t(kPanel) * storage.depth * sizeof(Bf16); }
  size_t work_bytes() const { return 0; }

  void copy_row(Input input, char* tile, int row) const {
    Operand* to = reinterpret_cast<Operand*>(tile) + row * kChunk;
    for (int chunk = 0, depth = storage.depth; chunk < depth; chunk += kChunk, to += kTileRows * kChunk)
      KVBATON_UNROLL for (int offset = 0; offset < kChunk; offset += kLanes)
        store_operands(to + offset, input.at(chunk + offset));
  }

  // Returns what `multiply` is to be given for the panel.
  const char* open(const char* panel, char*) const { return panel; }

  // A single tile is bound by memory, and prefetches just ahead of itself. Several share out the next panel.
  void multiply(const char* tile, const char* panel, Turn turn, float* sums) const {
    const int pace = ceil_div(kPairBytes, turn.num_tiles);
    const size_t lead = turn.num_tiles == 1 ? kStreamAhead : panel_bytes() + turn.tile * pace * (storage.depth / 2);
    with_rows<Multiply>(turn.num_rows, reinterpret_cast<const Operand*>(tile), reinterpret_cast<const Bf16*>(panel),
                        storage.depth, uintptr_t(panel) + lead, pace, sums);
  }

  float weight(const char* panel, int column, int input) const {
    return widen(reinterpret_cast<const Bf16*>(panel)[(input / 2 * kPanel + column) * 2 + input % 2]);
  }
};
