// The second half of an adapter's product, b times (a times x), which is added to a tile's sums while they are at hand.
//
// `b` is packed as bfloat16 weights are. A fused matrix has its parts' `b` along a diagonal, so a panel keeps only the
// inputs that are not all zero for its columns.

template <int Rows>
struct LowRankChunk {
  __attribute__((noinline)) static void run(const Operand* left, const Bf16* weights, int depth, uintptr_t ahead,
                                            float* sums) {
    [[maybe_unused]] const ProductMode mode;
    Tile<Rows> tile;
    tile.restore(sums, kPanel);
    for (int input = 0; input < depth; input += 2, weights += 2 * kPanel, ahead += kPairBytes) {
      prefetch_pair(ahead);
      tile.template add_pair<kChunk>(left + input, weights, weights + kPanel);
    }
    tile.save(sums, kPanel);
  }
};

// `rows` are those of the tile that have the adapter whose panel this is.
template <int Rows>
struct AddLowRank {
  static void run(const float* inputs, int width, const int* rows, const Bf16* weights, int depth, float* sums) {
    alignas(64) Operand left[Rows * kChunk];
    alignas(64) float addends[Rows * kPanel] = {};
    const size_t panel_bytes = size_t(kPanel) * depth * sizeof(Bf16);
    for (int first = 0; first < depth; first += kChunk, weights += kChunk * kPanel) {
      const int num_inputs = std::min(kChunk, depth - first);
      for (int row = 0; row < Rows; ++row)
        for (int offset = 0; offset < num_inputs; offset += kLanes)
          store_operands(left + row * kChunk + offset, load<Floats>(inputs + rows[row] * width + first + offset));
      LowRankChunk<Rows>::run(left, weights, num_inputs, uintptr_t(weights) + 2 * panel_bytes, addends);
    }
    for (int row = 0; row < Rows; ++row)
      for (int column = 0; column < kPanel; column += kLanes) {
        float* sum = sums + rows[row] * kPanel + column;
        store(sum, load<Floats>(sum) + load<Floats>(addends + row * kPanel + column));
      }
  }
};

// Adds to the sums of the tile's rows that have an adapter. The tile's first row is `first_row` of `num_rows`.
inline void add_low_rank(const LowRank& low_rank, const Batch& batch, int first_row, int size, int num_rows, int panel,
                         int num_panels, float* sums) {
  int adapters[kTileRows];
  for (int row = 0; row < size; ++row) adapters[row] = batch.adapter_of(first_row + row, num_rows);
  const size_t panel_size = size_t(kPanel) * low_rank.depth;
  for (int first = 0; first < size; ++first) {
    const int adapter = adapters[first];
    if (!adapter) continue;
    int rows[kTileRows], count = 0;
    for (int row = first; row < size; ++row)
      if (adapters[row] == adapter) rows[count++] = row, adapters[row] = 0;

    const size_t stored_panel = size_t(adapter) * num_panels + panel;
    const Bf16* weights = low_rank.panels + stored_panel * panel_size;
    const float* inputs = low_rank.inputs + size_t(first_row) * low_rank.width + low_rank.first_inputs[stored_panel];
    with_rows<AddLowRank>(count, inputs, low_rank.width, rows, weights, low_rank.depth, sums);
  }
}
