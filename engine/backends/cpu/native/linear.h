// The matrix product, with the norm before it and the bias, activation or residual after it.
//
// Weights are packed as [panel][pair of inputs][kPanel columns][2], so a thread reads them as one stream. A task is one
// panel for one band of rows. Each thread keeps its own copy of the band, normalized and laid out as
// [tile][chunk of inputs][kTileRows][kChunk], which stays in its cache while the panels pass.
//
// Experts' matrices follow one another, and each has bands of its own: the rows of the tokens that chose it.
// So it is with heads and adapters, but their results go back to the rows that they came from.

constexpr int kChunk = 32;
constexpr int kBandBytes = 512 << 10;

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

inline void copy_row(const Op& op, int row, Operand* to) {
  const int width = op.x_width;
  const float *x = op.x + size_t(row) * width, *norm = op.norm;
  const float scale = norm ? inverse_rms(x, width, op.norm_eps) : 1.0f;
  for (int chunk = 0; chunk < width; chunk += kChunk, to += kTileRows * kChunk) {
    KVBATON_UNROLL for (int offset = 0; offset < kChunk; offset += kLanes) {
      const int input = chunk + offset;
      Floats part = load_first(x + input, width - input);
      if (norm) part = part * scale * load_first(norm + input, width - input);
      store_operands(to + offset, part);
    }
  }
}

KVBATON_INLINE void finish_row(const Op& op, int row, int panel, const float* bias, const float* addend,
                               const float* sums) {
  Floats halves[2] = {load<Floats>(sums), load<Floats>(sums + kLanes)};
  if (bias)
    for (int half = 0; half < 2; ++half) halves[half] += load<Floats>(bias + half * kLanes);
  if (addend)
    for (int half = 0; half < 2; ++half) halves[half] += load<Floats>(addend + half * kLanes);
  float* out = op.out + size_t(row) * op.out_width;
  if (op.is_gated())
    return store_first(out + panel * kLanes, gated(op.gate, halves[0], halves[1]), op.out_width - panel * kLanes);
  for (int half = 0; half < 2; ++half) {
    const int column = panel * kPanel + half * kLanes, count = op.out_width - column;
    if (op.kind == Kind::add_linear) halves[half] += load_first(out + column, count);
    store_first(out + column, halves[half], count);
  }
}

inline void add_bands(std::vector<Band>& bands, Band all, int band_tiles) {
  const Tiling tiling(all.num_rows);
  const int num_bands = ceil_div(tiling.num_tiles, band_tiles);
  for (int band = 0; band < num_bands; ++band) {
    const int start = tiling.start(band * tiling.num_tiles / num_bands);
    const int end = tiling.start((band + 1) * tiling.num_tiles / num_bands);
    bands.push_back({all.matrix, all.first_row + start, end - start});
  }
}

// Null if the op has one matrix.
inline const Grouping* group_rows(Engine& engine, const Op& op, int num_rows) {
  const auto own_row = [](int row, int) { return row; };
  const int num_heads = op.attention.num_heads;
  switch (op.kind) {
    case Kind::gated_experts:
    case Kind::experts: return &engine.routing.by_expert;
    case Kind::by_head:
      engine.grouping.sort(num_rows * num_heads, [&](int row) { return row % num_heads; }, own_row);
      return &engine.grouping;
    case Kind::by_adapter:
      engine.grouping.sort(num_rows, [&](int row) { return engine.batch.adapter_of(row, num_rows); }, own_row);
      return &engine.grouping;
    default: return nullptr;
  }
}

inline void form_bands(Engine& engine, const Op& op, const Grouping* grouping, int num_rows, int band_tiles) {
  engine.bands.clear();
  if (!grouping) return add_bands(engine.bands, {0, 0, num_rows}, band_tiles);
  const std::vector<int32_t>& starts = grouping->starts;
  for (int matrix = op.kind == Kind::by_adapter ? 1 : 0; matrix + 1 < int(starts.size()); ++matrix)
    add_bands(engine.bands, {matrix, starts[matrix], starts[matrix + 1] - starts[matrix]}, band_tiles);
}

inline void linear(Engine& engine, const Op& recorded, int num_rows) {
  const int depth = round_up(recorded.x_width, kChunk);
  const int panel_outputs = recorded.is_gated() ? kLanes : kPanel;
  const int num_panels = ceil_div(recorded.out_width, panel_outputs);
  const size_t tile_size = size_t(kTileRows) * depth, panel_size = size_t(kPanel) * depth;
  const int band_tiles = std::max<int>(3, kBandBytes / (tile_size * sizeof(Operand)));
  const Grouping* grouping = group_rows(engine, recorded, num_rows);
  form_bands(engine, recorded, grouping, num_rows, band_tiles);
  int most_rows = 0;
  for (const Band& band : engine.bands) most_rows = std::max(most_rows, band.num_rows);
  engine.reserve_scratch(Tiling(most_rows).num_tiles * tile_size * sizeof(Operand));
  // The rows to read and to write, by place. Experts' results stay sorted until they are mixed.
  const int32_t* sources = grouping && recorded.kind != Kind::experts ? grouping->rows.data() : nullptr;
  const int32_t* targets = recorded.kind != Kind::gated_experts ? sources : nullptr;

  engine.threads.run(int(engine.bands.size()) * num_panels, [&](int task, int thread) {
    const Op op = recorded;  // a local copy, which stores cannot alias
    const auto row_at = [&](int place) { return targets ? targets[place] : place; };
    const int band_index = task / num_panels, panel = task % num_panels;
    const Band band = engine.bands[band_index];
    const Tiling tiling(band.num_rows);
    Scratch& scratch = engine.scratch[thread];
    Operand* left = reinterpret_cast<Operand*>(scratch.lines.data());
    if (scratch.holds != band_index) {
      for (int tile = 0; tile < tiling.num_tiles; ++tile)
        for (int row = 0, start = band.first_row + tiling.start(tile); row < tiling.size(tile); ++row)
          copy_row(op, sources ? sources[start + row] : start + row, left + tile * tile_size + row * kChunk);
      scratch.holds = band_index;
    }
    const size_t stored_panel = size_t(band.matrix) * num_panels + panel;
    const Bf16* weights = op.panels + stored_panel * panel_size;
    const float* bias = op.bias ? op.bias + stored_panel * kPanel : nullptr;
    // A single tile is bound by memory, and prefetches just ahead of itself. Several share out the next panel.
    const int pace = ceil_div(kPairBytes, tiling.num_tiles);
    uintptr_t ahead = uintptr_t(weights) + (tiling.num_tiles == 1 ? kStreamAhead : panel_size * sizeof(Bf16));
    for (int tile = 0; tile < tiling.num_tiles; ++tile, ahead += pace * (depth / 2)) {
      const int start = band.first_row + tiling.start(tile), size = tiling.size(tile);
      alignas(64) float sums[kTileRows * kPanel];
      for (int row = 0; row < size; ++row) {  // the rows are too far apart for the hardware to foresee
        const uintptr_t out = uintptr_t(op.out + size_t(row_at(start + row)) * op.out_width + panel * panel_outputs);
        for (size_t line = 0; line < panel_outputs * sizeof(float); line += 64) prefetch(out + line);
      }
      with_rows<Multiply>(size, left + tile * tile_size, weights, depth, ahead, pace, &sums[0]);
      for (int place = start; place < start + size; ++place) {
        const bool is_adapted = op.addend && engine.batch.adapter_of(place, num_rows);
        const float* addend = is_adapted ? op.addend + (size_t(place) * num_panels + panel) * kPanel : nullptr;
        finish_row(op, row_at(place), panel, bias, addend, sums + (place - start) * kPanel);
      }
    }
  });
}

// An embedding is a column of a packed matrix, so a tied head needs no second copy.
inline void embed(Engine& engine, const Op& op, int num_rows) {
  for (const Token& token : engine.batch.tokens)
    require(token.id >= 0 && token.id < op.vocab_size, "a token id is outside the vocabulary");
  const size_t panel_size = size_t(kPanel) * round_up(op.out_width, kChunk);
  engine.for_rows(num_rows, [&](int row) {
    const int id = engine.batch.tokens[row].id;
    const Bf16* column = op.panels + id / kPanel * panel_size + id % kPanel * 2;
    float* out = op.out + size_t(row) * op.out_width;
    for (int input = 0; input < op.out_width; ++input)
      out[input] = widen(column[input / 2 * 2 * kPanel + input % 2]) * op.scale;
  });
}
