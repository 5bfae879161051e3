// The matrix product, with the norm before it and the bias, activation or residual after it.
//
// A task is one panel of weights for one band of rows. Each thread keeps its own copy of the band, normalized and laid
// out as the weights' format likes, which stays in its cache while the panels pass.
//
// Experts' matrices follow one another, and each has bands of its own: the rows of the tokens that chose it.
// So it is with heads and adapters, but their results go back to the rows that they came from.

constexpr int kBandBytes = 512 << 10;

// Calls body(product) with the best instructions that this machine has for those codes.
template <int Bits, bool Floating, class Body>
void with_integer_product(const Storage& storage, const Body& body) {
  using Layout = Codes<Bits, Floating>;
#if defined(KVBATON_AVX)
  if constexpr (kLanes == 16)
    if (__builtin_cpu_supports("avx512vnni")) return body(IntegerProduct<Layout, VnniDot>{storage});
  using Dot = std::conditional_t<Bits == 4 && !Floating, NibbleDot, ShortDot>;
#else
#ifdef __aarch64__
  if (has_dot_product()) return body(IntegerProduct<Layout, SignedDot>{storage});
#endif
  using Dot = ShortDot;
#endif
  body(IntegerProduct<Layout, Dot>{storage});
}

// Calls body(product) with the class for that format.
template <class Body>
void with_product(const Storage& storage, const Body& body) {
  if (!storage.bits) return body(Bf16Product{storage});
  if (storage.bits == 8 && storage.floating) return body(Fp8Product{{storage}});
  if (storage.bits == 8) return with_integer_product<8, false>(storage, body);
  if (storage.floating) return with_integer_product<4, true>(storage, body);
  with_integer_product<4, false>(storage, body);
}

// If the matrix takes its inputs in an order of its own, they are first gathered into `work`.
inline Input input_of(const Op& op, int row, int matrix, float* work) {
  const float* x = op.x + size_t(row) * op.x_width;
  const Input input{x, op.norm, op.x_width, op.norm ? inverse_rms(x, op.x_width, op.norm_eps) : 1.0f};
  if (!op.storage.input_order) return input;
  const int32_t* order = op.storage.input_order + size_t(matrix) * op.storage.depth;
  for (int place = 0; place < op.storage.depth; ++place) {
    const int index = order[place];
    work[place] = index == op.x_width ? 0 : x[index] * input.scale * (op.norm ? op.norm[index] : 1);
  }
  return {work, nullptr, op.storage.depth, 1.0f};
}

KVBATON_INLINE void finish_row(const Op& op, int row, int panel, const float* bias, const float* sums) {
  Floats halves[2] = {load<Floats>(sums), load<Floats>(sums + kLanes)};
  if (bias)
    for (int half = 0; half < 2; ++half) halves[half] += load<Floats>(bias + half * kLanes);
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

template <class Product>
void multiply_bands(Engine& engine, const Op& recorded, const Product& product, int num_rows) {
  const int panel_outputs = recorded.is_gated() ? kLanes : kPanel;
  const int num_panels = ceil_div(recorded.out_width, panel_outputs);
  const size_t tile_bytes = product.tile_bytes(), panel_bytes = product.panel_bytes();
  const size_t order_bytes = recorded.storage.input_order ? recorded.storage.depth * sizeof(float) : 0;
  const size_t work_bytes = std::max(product.work_bytes(), order_bytes);
  const bool is_narrow = recorded.kind == Kind::by_adapter;  // with so few panels, threads must share out the rows
  const int band_tiles = is_narrow ? 1 : std::max<int>(3, kBandBytes / tile_bytes);
  const Grouping* grouping = group_rows(engine, recorded, num_rows);
  form_bands(engine, recorded, grouping, num_rows, band_tiles);
  int most_rows = 0;
  for (const Band& band : engine.bands) most_rows = std::max(most_rows, band.num_rows);
  engine.reserve_scratch(work_bytes + Tiling(most_rows).num_tiles * tile_bytes);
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
    char *work = reinterpret_cast<char*>(scratch.lines.data()), *left = work + work_bytes;
    if (scratch.holds != band_index) {
      for (int tile = 0; tile < tiling.num_tiles; ++tile)
        for (int row = 0, start = band.first_row + tiling.start(tile); row < tiling.size(tile); ++row) {
          const int source = sources ? sources[start + row] : start + row;
          const Input input = input_of(op, source, band.matrix, reinterpret_cast<float*>(work));
          product.copy_row(input, left + tile * tile_bytes, row);
        }
      scratch.holds = band_index;
    }
    const size_t stored_panel = size_t(band.matrix) * num_panels + panel;
    const char* weights = product.open(op.panels + stored_panel * panel_bytes, work);
    const float* bias = op.bias ? op.bias + stored_panel * kPanel : nullptr;
    for (int tile = 0; tile < tiling.num_tiles; ++tile) {
      const int start = band.first_row + tiling.start(tile), size = tiling.size(tile);
      alignas(64) float sums[kTileRows * kPanel];
      for (int row = 0; row < size; ++row) {  // the rows are too far apart for the hardware to foresee
        const uintptr_t out = uintptr_t(op.out + size_t(row_at(start + row)) * op.out_width + panel * panel_outputs);
        for (size_t line = 0; line < panel_outputs * sizeof(float); line += 64) prefetch(out + line);
      }
      product.multiply(left + tile * tile_bytes, weights, {tile, tiling.num_tiles, size}, sums);
      if (op.low_rank.inputs) add_low_rank(op.low_rank, engine.batch, start, size, num_rows, panel, num_panels, sums);
      for (int row = 0; row < size; ++row) finish_row(op, row_at(start + row), panel, bias, sums + row * kPanel);
    }
  });
}

inline void linear(Engine& engine, const Op& op, int num_rows) {
  with_product(op.storage, [&](const auto& product) { multiply_bands(engine, op, product, num_rows); });
}

// An embedding is a column of a packed matrix, so a tied head needs no second copy.
inline void embed(Engine& engine, const Op& op, int num_rows) {
  for (const Token& token : engine.batch.tokens)
    require(token.id >= 0 && token.id < op.vocab_size, "a token id is outside the vocabulary");
  const int32_t* order = op.storage.input_order;
  with_product(op.storage, [&](const auto& product) {
    engine.for_rows(num_rows, [&](int row) {
      const int id = engine.batch.tokens[row].id;
      const char* panel = op.panels + id / kPanel * product.panel_bytes();
      float* out = op.out + size_t(row) * op.out_width;
      for (int place = 0; place < op.storage.depth; ++place) {
        const int input = order ? order[place] : place;
        if (input < op.out_width) out[input] = product.weight(panel, id % kPanel, place) * op.scale;
      }
    });
  });
}
