// The layout of KV inside a block, and the kernels that write it and read it back.
//
// A block is [layer][KV head][strip]. A strip holds the keys of some tokens and then their values. Normally it has
// kLanes tokens, laid out as the right side of attention's two products, which then read it in place:
//
//   keys    [pair of dims][token][2]
//   values  [pair of tokens][dim][2]
//
// If the block size or head_dim is not a multiple of kLanes, a strip is a single token's plain key and value, and
// attention copies what it needs into full strips.

struct StripShape {
  int num_tokens, num_dims;

  int size() const { return 2 * num_tokens * num_dims; }
  int key(int token, int dim) const { return (dim / 2 * num_tokens + token) * 2 + dim % 2; }
  int value(int token, int dim) const {
    return num_tokens * num_dims + (num_tokens == 1 ? dim : (token / 2 * num_dims + dim) * 2 + token % 2);
  }
};

// One layer's part of the pool.
struct Blocks {
  bool in_place;
  StripShape shape;
  int block_size;
  size_t block_elements, head_elements;
  Bf16* data;

  Blocks(const Engine& engine, int layer)
      : in_place(engine.model.block_size % kLanes == 0 && engine.model.head_dim % kLanes == 0),
        shape{in_place ? kLanes : 1, engine.model.head_dim},
        block_size(engine.model.block_size),
        block_elements(engine.pool.block_elements),
        head_elements(size_t(2) * block_size * shape.num_dims),
        data(engine.pool.data + head_elements * engine.model.num_kv_heads * layer) {}

  Bf16* strip(const int32_t* table, int position, int head) const {
    const size_t first_token = position % block_size - slot(position);
    return data + table[position / block_size] * block_elements + head * head_elements +
           first_token * 2 * shape.num_dims;
  }
  int slot(int position) const { return in_place ? position % kLanes : 0; }
};

inline void compute_angles(Engine& engine, int num_rows) {
  const Model& model = engine.model;
  const int half = model.head_dim / 2;
  engine.batch.angles.resize(size_t(num_rows) * model.head_dim);
  engine.for_rows(num_rows, [&](int row) {
    float* angles = &engine.batch.angles[size_t(row) * model.head_dim];
    for (int pair = 0; pair < half; ++pair) {
      // The angle is rounded to a float, as in training. Doubles then hide the differences between math libraries.
      const double angle = float(engine.batch.tokens[row].position) * model.rope_frequencies[pair];
      angles[pair] = float(std::cos(angle)) * model.rope_scale;
      angles[half + pair] = float(std::sin(angle)) * model.rope_scale;
    }
  });
}

inline void rotate(const Model& model, float* head, const float* angles, const float* norm) {
  const int half = model.head_dim / 2;
  const float scale = norm ? inverse_rms(head, model.head_dim, model.norm_eps) : 1.0f;
  for (int dim = 0; dim < half; dim += kLanes) {
    const int count = half - dim;
    Floats low = load_first(head + dim, count), high = load_first(head + half + dim, count);
    if (norm) {
      low = low * scale * load_first(norm + dim, count);
      high = high * scale * load_first(norm + half + dim, count);
    }
    const Floats cos = load_first(angles + dim, count), sin = load_first(angles + half + dim, count);
    store_first(head + dim, low * cos - high * sin, count);
    store_first(head + half + dim, high * cos + low * sin, count);
  }
}

inline void append(const Blocks& blocks, const Token& token, int head, const float* key, const float* value) {
  const StripShape shape = blocks.shape;
  Bf16* strip = blocks.strip(token.table, token.position, head);
  const int slot = blocks.slot(token.position), value_stride = blocks.in_place ? 2 : 1;
  Bf16 *keys = strip + shape.key(slot, 0), *values = strip + shape.value(slot, 0);
  for (int dim = 0; dim < shape.num_dims; dim += kLanes) {
    const int count = std::min(kLanes, shape.num_dims - dim);
    Bf16 narrowed[2][kLanes];
    store(narrowed[0], narrow(load_first(key + dim, count)));
    store(narrowed[1], narrow(load_first(value + dim, count)));
    for (int i = 0; i < count; i += 2)
      std::memcpy(keys + (dim + i) * shape.num_tokens, &narrowed[0][i], 2 * sizeof(Bf16));
    for (int i = 0; i < count; ++i) values[(dim + i) * value_stride] = narrowed[1][i];
  }
  // Values are read in pairs of tokens. A stale partner has weight 0, but that would not cancel a NaN.
  if (blocks.in_place && token.ends_row && slot % 2 == 0)
    for (int dim = 0; dim < shape.num_dims; ++dim) values[2 * dim + 1] = 0;
}

// Each row of op.out has a token's query heads, key heads and value heads.
inline void rotate_and_append(Engine& engine, const Op& op, int num_rows) {
  const Model& model = engine.model;
  const Blocks blocks(engine, op.layer);
  engine.for_rows(num_rows, [&](int row) {
    const float* angles = &engine.batch.angles[size_t(row) * model.head_dim];
    float* head = op.out + size_t(row) * op.out_width;
    for (int index = 0; index < model.num_heads; ++index, head += model.head_dim) rotate(model, head, angles, op.norm);
    for (int index = 0; index < model.num_kv_heads; ++index, head += model.head_dim) {
      rotate(model, head, angles, op.key_norm);
      append(blocks, engine.batch.tokens[row], index, head, head + model.num_kv_heads * model.head_dim);
    }
  });
}

// Fills each row of op.out with a token's key heads and then its value heads.
inline void lookup(Engine& engine, const Op& op, int num_rows) {
  const Blocks blocks(engine, op.layer);
  engine.for_rows(num_rows, [&](int row) {
    const Token& token = engine.batch.tokens[row];
    float* out = op.out + size_t(row) * op.out_width;
    for (int head = 0, slot = blocks.slot(token.position); head < engine.model.num_kv_heads; ++head) {
      const Bf16* strip = blocks.strip(token.table, token.position, head);
      for (int dim = 0; dim < blocks.shape.num_dims; ++dim, ++out) {
        out[0] = widen(strip[blocks.shape.key(slot, dim)]);
        out[op.out_width / 2] = widen(strip[blocks.shape.value(slot, dim)]);
      }
    }
  });
}
