// Chooses the blocks that each sparse token reads, by the rule in kv/sparse.py.
//
// All choose before any attends, so that a disk has the whole layer's reads to work on at once.

inline int32_t* choice_of(Engine& engine, const Op& op, int row, int kv_head) {
  return &engine.choices[(size_t(row) * op.attention.num_kv_heads + kv_head) * op.attention.sparse_blocks];
}

// Of the token's full blocks.
inline void find_merits(const Op& op, const Blocks& blocks, const Token& token, const float* queries, int kv_head,
                        float* merits) {
  const Sketches sketches(op, blocks);
  const int head_dim = op.attention.head_dim, group = op.attention.num_heads / op.attention.num_kv_heads;
  const int num_full = token.position / blocks.block_size;
  float *scores = merits + num_full, *padded = scores + group * num_full;
  std::fill_n(padded, group * sketches.num_dims(), 0.0f);
  for (int head = 0; head < group; ++head)
    std::copy_n(queries + head * head_dim, head_dim, padded + head * sketches.num_dims());

  for (int index = 0; index < num_full; ++index) {
    sketches.prefetch_one(token.table[std::min(index + 4, num_full)], kv_head);
    for (int head = 0; head < group; ++head)
      scores[head * num_full + index] =
          sketches.best_score(token.table[index], kv_head, padded + head * sketches.num_dims());
  }
  std::fill_n(merits, num_full, -std::numeric_limits<float>::infinity());
  for (const float* own = scores; own < padded; own += num_full) {
    const float best = *std::max_element(own, own + num_full);
    for (int index = 0; index < num_full; ++index) merits[index] = std::max(merits[index], own[index] - best);
  }
}

inline void choose_blocks(Engine& engine, const Op& op, int row, int kv_head, Scratch& scratch) {
  const Attention& shape = op.attention;
  const Blocks blocks(engine.pool, engine.batch, op);
  const Token& token = engine.batch.tokens[row];
  const int first_latest = token.position / blocks.block_size + 1 - shape.latest_blocks;
  const float* queries = op.x + size_t(row) * op.x_width + kv_head * shape.num_heads / shape.num_kv_heads * shape.head_dim;
  float* merits = scratch.merits.data();
  find_merits(op, blocks, token, queries, kv_head, merits);

  int32_t *indices = scratch.indices.data(), *latest = indices + shape.sparse_blocks - shape.latest_blocks;
  std::iota(indices, indices + first_latest, 0);
  std::nth_element(indices + 1, latest, indices + first_latest,
                   [&](int a, int b) { return merits[a] != merits[b] ? merits[a] > merits[b] : a > b; });
  std::sort(indices + 1, latest);
  std::iota(latest, latest + shape.latest_blocks, first_latest);

  const Disk disk(engine, blocks);
  int32_t* choice = choice_of(engine, op, row, kv_head);
  for (int place = 0; place < shape.sparse_blocks; ++place) {
    choice[place] = token.table[indices[place]];
    if (disk.has(choice[place])) disk.announce(blocks.head_of(choice[place], kv_head), blocks.head_elements);
  }
}

inline void choose_all_blocks(Engine& engine, const Op& op) {
  const Batch& batch = engine.batch;
  const Attention& shape = op.attention;
  std::vector<int> rows;
  for (size_t row = 0; row < batch.tokens.size(); ++row) {
    if (!batch.tokens[row].is_sparse) continue;
    require(batch.tokens[row].position >= shape.sparse_blocks * engine.pool.block_size, "a sparse token is too early");
    rows.push_back(int(row));
  }
  if (rows.empty()) return;
  const size_t width = batch.group_stride / (batch.row_starts.size() - 1), group = shape.num_heads / shape.num_kv_heads;
  for (Scratch& own : engine.scratch) {
    own.merits.resize(width + group * (width + kMaxHeadDim));
    own.indices.resize(width);
  }
  engine.choices.resize(size_t(rows.back() + 1) * shape.num_kv_heads * shape.sparse_blocks);
  engine.threads.run(int(rows.size()) * shape.num_kv_heads, [&](int task, int thread) {
    choose_blocks(engine, op, rows[task / shape.num_kv_heads], task % shape.num_kv_heads, engine.scratch[thread]);
  });
}

// The token as one whose context is only the blocks that this KV head has chosen.
inline Token with_choice(Engine& engine, const Op& op, int row, int kv_head) {
  Token token = engine.batch.tokens[row];
  token.table = choice_of(engine, op, row, kv_head);
  token.position = (op.attention.sparse_blocks - 1) * engine.pool.block_size + token.position % engine.pool.block_size;
  return token;
}
