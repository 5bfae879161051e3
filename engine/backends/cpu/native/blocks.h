// The layout of KV inside a block, and the kernels that write it and read it back.
//
// A block is [layer][KV head][strip]. A strip holds the keys of some tokens and then their values. Normally it has
// kLanes tokens, laid out as the right side of attention's two products, which then read it in place:
//
//   keys    [pair of dims][token][2]
//   values  [pair of tokens][dim][2]
//
// If the block size or head_dim is not a multiple of kLanes, a strip is a single token's plain key and value, and
// attention copies what it needs into full strips. codes.h has the strips of quantized KV.
// A latent always has such a strip, with the key alone, as its value is the start of that.
//
// Attention can also read a GPU worker's overflow, as strips of a single token that lie as `Strides` says.

struct StripShape {
  int num_tokens, num_dims;

  int size() const { return 2 * num_tokens * num_dims; }
  int key(int token, int dim) const { return (dim / 2 * num_tokens + token) * 2 + dim % 2; }
  int value(int token, int dim) const {
    return num_tokens * num_dims + (num_tokens == 1 ? dim : (token / 2 * num_dims + dim) * 2 + token % 2);
  }
};

// One layer's part of the pool and of its overflow.
struct Blocks {
  bool is_latent, is_foreign, in_place;
  StripShape shape;
  CodeShape code_shape;
  int block_size;
  size_t table_offset, block_elements, token_elements, head_elements, value_offset, num_in_pool;
  Bf16 *data, *overflow;

  Blocks(const Pool& pool, const Batch& batch, const Op& op)
      : is_latent(op.attention.latent_width != 0),
        is_foreign(pool.strides.token != 0),
        in_place(!is_latent && !is_foreign && pool.block_size % kLanes == 0 && op.attention.head_dim % kLanes == 0),
        shape{in_place ? kLanes : 1, op.attention.head_dim},
        code_shape{shape.num_tokens, shape.num_dims * pool.coding.bits / 8},
        block_size(pool.block_size),
        table_offset(op.attention.group * batch.group_stride),
        block_elements(pool.block_elements),
        token_elements(code_shape.width ? code_shape.width + 2 : (is_latent ? 1 : 2) * shape.num_dims),
        head_elements(block_size * token_elements),
        value_offset(value(0, 0)),
        num_in_pool(pool.num_blocks),
        data(pool.data + op.layer_offset / sizeof(Bf16)),
        overflow(pool.overflow.data ? pool.overflow.data + op.layer_offset / sizeof(Bf16) : nullptr) {
    if (is_foreign)
      token_elements = pool.strides.token, head_elements = pool.strides.head, value_offset = pool.strides.value;
  }

  size_t block_at(const int32_t* table, int position) const { return table[table_offset + position / block_size]; }

  Bf16* head_of(size_t block, int head) const {
    Bf16* start = block < num_in_pool ? data + block * block_elements : overflow + (block - num_in_pool) * block_elements;
    return start + head * head_elements;
  }
  Bf16* strip(const int32_t* table, int position, int head) const {
    const size_t first_token = position % block_size - slot(position);
    return head_of(block_at(table, position), head) + first_token * token_elements;
  }
  uint8_t* codes(const int32_t* table, int position, int head) const {
    return reinterpret_cast<uint8_t*>(strip(table, position, head));
  }
  int slot(int position) const { return in_place ? position % kLanes : 0; }
  int value(int slot, int dim) const { return is_latent ? dim : shape.value(slot, dim); }
};

inline void find_angles(const Rope& rope, int position, float* angles) {
  for (int pair = 0, half = rope.num_dims() / 2; pair < half; ++pair) {
    // The angle is rounded to a float, as in training. Doubles then hide the differences between math libraries.
    const double angle = float(position) * rope.frequencies[pair];
    const float scale = rope.frequencies[pair] != 0 ? rope.scale : 1;
    angles[pair] = float(std::cos(angle)) * scale;
    angles[half + pair] = float(std::sin(angle)) * scale;
  }
}

// Makes the rope's table reach the batch's last position.
inline void extend_rope_table(Rope& rope, const Batch& batch) {
  const StripShape shape{kLanes, rope.num_dims()};
  const int first = int(rope.table.size() / shape.num_dims);
  int end = first;
  for (const Token& token : batch.tokens) end = std::max(end, round_up(token.position + 1, kLanes));
  rope.table.resize(size_t(end) * shape.num_dims);
  for (int position = first; position < end; ++position) {
    float angles[kMaxHeadDim];
    find_angles(rope, position, angles);
    const int slot = position % kLanes;
    Bf16* strip = &rope.table[size_t(position - slot) * shape.num_dims];
    for (int dim = 0; dim < shape.num_dims; ++dim) strip[shape.key(slot, dim)] = narrow(splat(angles[dim]))[0];
  }
}

// Runs once in a step for each rope, before the first layer that uses it.
inline void compute_angles(Engine& engine, const Op& op, int num_rows) {
  Rope& rope = engine.ropes[op.attention.rope];
  rope.angles.resize(size_t(num_rows) * rope.num_dims());
  engine.for_rows(num_rows, [&](int row) {
    find_angles(rope, engine.batch.tokens[row].position, &rope.angles[size_t(row) * rope.num_dims()]);
  });
  if (engine.pool.coding.bits) extend_rope_table(rope, engine.batch);
}

// Only the dims after a latent are rotated.
inline void rotate(const Op& op, float* head, const float* angles, const float* norm) {
  head += op.attention.latent_width;
  const int half = (op.attention.head_dim - op.attention.latent_width) / 2;
  const float scale = norm ? inverse_rms(head, op.attention.head_dim, op.norm_eps) : 1.0f;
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

// A token's key has two numbers in each of many lines, which would otherwise be waited for a few at a time.
KVBATON_INLINE void prefetch_slot(const Blocks& blocks, const Token& token, int head) {
  const StripShape shape = blocks.shape;
  const Bf16* strip = blocks.strip(token.table, token.position, head);
  const int slot = blocks.slot(token.position);
  for (int dim = 0; dim < shape.num_dims; dim += 2) prefetch(uintptr_t(strip + shape.key(slot, dim)));
  for (int dim = 0; dim < shape.num_dims; dim += 16) prefetch(uintptr_t(strip + shape.value(slot, dim)));
}

// Overwrites the key and the value.
inline void append_codes(const Engine& engine, const Op& op, const Blocks& blocks, int row, int head, float* key,
                         float* value) {
  const Token& token = engine.batch.tokens[row];
  const Coding& coding = engine.pool.coding;
  const int head_dim = op.attention.head_dim;
  const Statistics statistics(op, head, head_dim);
  float center[kMaxHeadDim];
  std::copy_n(token.position ? statistics.center : statistics.first_center, head_dim, center);
  rotate(op, center, engine.ropes[op.attention.rope].angles_of(row), nullptr);
  for (int dim = 0; dim < head_dim; ++dim) key[dim] = (key[dim] - center[dim]) * statistics.gains[dim];
  const CodeShape single{1, blocks.code_shape.width};
  uint8_t bytes[2 * kMaxHeadDim + 4];
  for (const int part : {0, 1}) {
    float* x = part ? value : key;
    hadamard(coding, x, head_dim);
    const Bf16 scale = KVBATON_FOR_FORMAT(coding, quantize)(coding, x, head_dim, bytes + part * single.width);
    store(bytes + single.scales(0) + part * sizeof scale, scale);
  }
  put_codes(blocks.codes(token.table, token.position, head), blocks.code_shape, blocks.slot(token.position), bytes);
}

// Each row of op.out has a token's query heads, key heads and value heads.
inline void rotate_and_append(Engine& engine, const Op& op, int num_rows) {
  const Attention shape = op.attention;
  const Rope& rope = engine.ropes[shape.rope];
  const Blocks blocks(engine.pool, engine.batch, op);
  engine.for_rows(num_rows, [&](int row) {
    const Token& token = engine.batch.tokens[row];
    if (token.ends_row && blocks.in_place && !op.statistics)
      for (int index = 0; index < shape.num_kv_heads; ++index) prefetch_slot(blocks, token, index);
    const float* angles = rope.angles_of(row);
    float* head = op.out + size_t(row) * op.out_width;
    for (int index = 0; index < shape.num_heads; ++index, head += shape.head_dim) rotate(op, head, angles, op.norm);
    for (int index = 0; index < shape.num_kv_heads; ++index, head += shape.head_dim) {
      rotate(op, head, angles, op.key_norm);
      float* value = head + shape.num_kv_heads * shape.head_dim;
      if (shape.value_norm) normalize(value, shape.head_dim, nullptr, op.norm_eps);
      if (op.statistics) append_codes(engine, op, blocks, row, index, head, value);
      else append(blocks, token, index, head, value);
    }
  });
}

inline void rotate_queries(Engine& engine, const Op& op, int num_rows) {
  const Rope& rope = engine.ropes[op.attention.rope];
  engine.for_rows(num_rows, [&](int row) {
    float* heads = op.out + size_t(row) * op.out_width;
    for (int index = 0; index < op.attention.num_heads; ++index)
      rotate(op, heads + index * op.attention.head_dim, rope.angles_of(row), op.norm);
  });
}

inline void append_latent(Engine& engine, const Op& op, int num_rows) {
  const Blocks blocks(engine.pool, engine.batch, op);
  engine.for_rows(num_rows, [&](int row) {
    const Token& token = engine.batch.tokens[row];
    float* key = op.out + size_t(row) * op.out_width;
    normalize(key, op.attention.latent_width, op.norm, op.norm_eps);
    rotate(op, key, engine.ropes[op.attention.rope].angles_of(row), nullptr);
    Bf16* stored = blocks.strip(token.table, token.position, 0);
    for (int dim = 0; dim < op.out_width; dim += kLanes) {
      const int count = std::min(kLanes, op.out_width - dim);
      const Halves narrowed = narrow(load_first(key + dim, count));
      std::memcpy(stored + dim, &narrowed, count * sizeof(Bf16));
    }
  });
}

// Fills each row of op.out with a token's key heads and then its value heads. strips.py decodes quantized KV.
inline void lookup(Engine& engine, const Op& op, int num_rows) {
  const Blocks blocks(engine.pool, engine.batch, op);
  engine.for_rows(num_rows, [&](int row) {
    const Token& token = engine.batch.tokens[row];
    float* out = op.out + size_t(row) * op.out_width;
    for (int head = 0, slot = blocks.slot(token.position); head < op.attention.num_kv_heads; ++head) {
      const Bf16* strip = blocks.strip(token.table, token.position, head);
      for (int dim = 0; dim < blocks.shape.num_dims; ++dim, ++out) {
        out[0] = widen(strip[blocks.shape.key(slot, dim)]);
        out[op.out_width / 2] = widen(strip[blocks.value(slot, dim)]);
      }
    }
  });
}
