// One task of paged attention, the same for prefill and decode.
//
// A task is one KV head for one team of tokens; each query head of each token is a row. Keys are taken a span at a
// time, at fixed absolute positions, with a running softmax. A key that a row does not see has a weight of exactly 0
// and leaves its sums as they were, so a row gets the same bits whatever rows it shares a tile with.
//
// The sinks that have left a row's window get a pass of their own, first. The blocks between them and the window are
// never read: the table may name anything there.
//
// Quantized strips are widened a span at a time into the thread's cache, and go through the same two products. Strips
// on disk are staged there too.

// The query heads in a team: enough to repay reading a span's keys, and few enough to stay cached.
constexpr int kTeamRows = 96;

struct Members {
  const Token* tokens;
  const int32_t* indices;  // of the team's among those. Unless the team is the last, the next one's follow
  const int32_t* rows;     // of the op's buffers
  int count;
  bool are_last;
};

class Team {
 public:
  static size_t scratch_bytes(const Attention& shape, int num_tokens) {
    const size_t num_dims = round_up(shape.head_dim, kPanel);
    const size_t num_rows = num_tokens * shape.num_heads / shape.num_kv_heads;
    return 4 * kSpan * num_dims * sizeof(Bf16) +
           num_rows * (sizeof(Softmax) + 2 * kQueryStride * sizeof(Operand) + num_dims * sizeof(float));
  }

  Team(Engine& engine, const Op& op, const Members& members, int kv_head, Scratch& scratch)
      : op_(op),
        coding_(engine.pool.coding),
        rope_table_(engine.ropes[op.attention.rope].table.data()),
        rope_shares_(engine.ropes[op.attention.rope].shares.data()),
        rope_scale_(engine.ropes[op.attention.rope].scale),
        blocks_(engine.pool, engine.batch, op),
        disk_(engine, blocks_),
        tokens_(members.tokens),
        members_(members.indices),
        rows_(members.rows),
        num_members_(members.count),
        is_last_(members.are_last),
        kv_head_(kv_head),
        num_heads_(op.attention.num_heads / op.attention.num_kv_heads),
        head_dim_(op.attention.head_dim),
        sums_stride_(round_up(head_dim_, kPanel)) {
    const int num_rows = num_members_ * num_heads_;
    strips_.num_dims = rope_strips_.num_dims = round_up(head_dim_, kLanes);
    strips_.num_value_dims = op.attention.value_dim();
    rope_strips_.adds = true;
    staging_ = reinterpret_cast<Bf16*>(scratch.lines.data());
    copies_ = staging_ + 2 * kSpan * sums_stride_;
    softmaxes_ = reinterpret_cast<Softmax*>(copies_ + 2 * kSpan * sums_stride_);
    queries_ = reinterpret_cast<Operand*>(softmaxes_ + num_rows);
    sums_ = reinterpret_cast<float*>(queries_ + num_rows * kQueryStride);
    center_queries_ = reinterpret_cast<Operand*>(sums_ + num_rows * sums_stride_);
  }

  void attend() {
    start_rows();
    for (const bool sinks : {true, false}) {
      in_sinks_ = sinks;
      attend_pass();
    }
    finish_rows();
  }

 private:
  const Token& token(int member) const { return tokens_[members_[member]]; }

  void attend_pass() {
    Range all{std::numeric_limits<int>::max(), 0};
    for (int member = 0; member < num_members_; ++member) all.include(positions_seen_by(member));
    for (span_ = all.first / kSpan * kSpan; span_ < all.end; span_ += kSpan) {
      for (int member = 0, end; member < num_members_; member = end) {
        Range range = seen_by(member);
        for (end = member + 1; end < num_members_ && same_blocks(member, end); ++end) range.include(seen_by(end));
        if (range.empty()) continue;
        const bool is_staged = disk_.is_used() && stage(token(member).table, range);
        if (coding_.bits) widen_strips(token(member).table, range);
        else find_strips(token(member).table, range);
        const bool cold = blocks_.in_place && !coding_.bits && !is_staged;
        if (cold) find_next_strips(&strips_.at[range.end_strip()], end, all.end);
        const Tiling tiling((end - member) * num_heads_);
        for (int tile = 0; tile < tiling.num_tiles; ++tile)
          attend_tile(member * num_heads_ + tiling.start(tile), tiling.size(tile), tile == 0 && cold);
      }
    }
  }

  // Where a row's head is, in a buffer with a row for each token.
  size_t offset(int row, int width, int head_dim) const {
    return size_t(rows_[row / num_heads_]) * width + (kv_head_ * num_heads_ + row % num_heads_) * head_dim;
  }

  // In this pass, counted from position 0.
  Range positions_seen_by(int member) const {
    const int end = token(member).position + 1, first = std::max(0, end - op_.attention.window);
    return in_sinks_ ? Range{0, std::min(first, op_.attention.sink_tokens)} : Range{first, end};
  }

  Range seen_by(int member) const {
    const Range seen = positions_seen_by(member);
    return {std::max(0, seen.first - span_), std::min(kSpan, seen.end - span_)};
  }

  // Whether one table serves both in this span: they are of one sequence, or the span is in a prefix that they share.
  // Entries are compared only where both see all of the span, as those of freed blocks are equal too.
  bool same_blocks(int one, int other) const {
    const int32_t* table = token(one).table + blocks_.table_offset;
    const int32_t* other_table = token(other).table + blocks_.table_offset;
    if (table == other_table) return true;
    for (const Range seen : {seen_by(one), seen_by(other)})
      if (seen.end - seen.first != kSpan) return false;
    const int first = span_ / blocks_.block_size, end = ceil_div(span_ + kSpan, blocks_.block_size);
    return std::equal(table + first, table + end, other_table + first);
  }

  void start_rows() {
    const float scale = kLog2E / op_.attention.score_divisor;
    for (int row = 0; row < num_members_ * num_heads_; ++row) {
      const float* query = op_.x + offset(row, op_.x_width, head_dim_);
      float turned[kMaxHeadDim];
      if (coding_.bits) query = turn_query(row, query, scale, turned);
      for (int dim = 0; dim < sums_stride_; dim += kLanes) {
        store_operands(queries_ + row * kQueryStride + dim, load_first(query + dim, head_dim_ - dim) * scale);
        store(sums_ + row * sums_stride_ + dim, Floats{});
      }
      softmaxes_[row].total = Floats{};
      softmaxes_[row].peak = -1e30f;  // finite, so that a span in which the row sees nothing makes no NaN
      if (op_.bias) {                 // the row starts as if it had seen one key, with the sink logit for its score
        softmaxes_[row].total[0] = 1;
        softmaxes_[row].peak = op_.bias[kv_head_ * num_heads_ + row % num_heads_] * kLog2E;
      }
    }
  }

  // Prepares the row's product with the centers, and returns its query as it is to meet the codes.
  const float* turn_query(int row, const float* query, float scale, float* turned) {
    const Statistics statistics(op_, kv_head_, head_dim_);
    const float* center = statistics.center;
    for (int low = 0, half = head_dim_ / 2; low < half; ++low) {
      turned[low] = query[low] * center[low] + query[half + low] * center[half + low];
      turned[half + low] = query[half + low] * center[low] - query[low] * center[half + low];
    }
    Floats extra{};
    for (int dim = 0; dim < head_dim_; dim += kLanes) {
      const Floats part = load<Floats>(query + dim);
      store_operands(center_queries_ + row * kQueryStride + dim, load<Floats>(turned + dim) * scale);
      const Floats apart = load<Floats>(statistics.first_center + dim) - load<Floats>(center + dim);
      extra = fma(part, apart * load<Floats>(rope_shares_ + dim), extra);
      store(turned + dim, part / load<Floats>(statistics.gains + dim));
    }
    softmaxes_[row].first_extra = sum_of_lanes(extra) * scale * rope_scale_;
    hadamard(coding_, turned, head_dim_);
    return turned;
  }

  void finish_rows() {
    for (int row = 0; row < num_members_ * num_heads_; ++row) {
      const float scale = 1.0f / sum_of_lanes(softmaxes_[row].total);
      const int value_dim = op_.attention.value_dim();
      float* out = op_.out + offset(row, op_.out_width, value_dim);
      for (int dim = 0; dim < value_dim; dim += kLanes)
        store_first(out + dim, load<Floats>(sums_ + row * sums_stride_ + dim) * scale, value_dim - dim);
      if (coding_.bits) hadamard(coding_, out, head_dim_);
      if (op_.log_totals)
        op_.log_totals[offset(row, op_.attention.num_heads, 1)] = softmaxes_[row].peak - std::log2(scale);
    }
  }

  // Reads those of the span's strips that are on disk, and returns whether there were any.
  bool stage(const int32_t* table, Range range) {
    bool has_any = false;
    const int last_end = round_up(span_ + range.end, blocks_.shape.num_tokens);
    for (int first = span_ + range.first - blocks_.slot(range.first), end; first < last_end; first = end) {
      end = std::min(last_end, round_up(first + 1, blocks_.block_size));
      if (!disk_.has(blocks_.block_at(table, first))) continue;
      disk_.read(staged(first), blocks_.strip(table, first, kv_head_), (end - first) * blocks_.token_elements);
      has_any = true;
    }
    return has_any;
  }

  Bf16* staged(int position) const {
    return staging_ + (position - blocks_.slot(position) - span_) * blocks_.token_elements;
  }

  const Bf16* strip_at(const int32_t* table, int position) const {
    const bool is_staged = disk_.is_used() && disk_.has(blocks_.block_at(table, position));
    return is_staged ? staged(position) : blocks_.strip(table, position, kv_head_);
  }

  const uint8_t* codes_at(const int32_t* table, int position) const {
    return reinterpret_cast<const uint8_t*>(strip_at(table, position));
  }

  void find_strips(const int32_t* table, Range range) {
    for (int strip = range.first_strip(); strip < range.end_strip(); ++strip)
      strips_.at[strip] = blocks_.in_place ? strip_at(table, span_ + strip * kLanes) : copy_strip(table, strip, range);
  }

  // Guesses what is read next: this span for the next member, or else the next span, or else the next task's first.
  void find_next_strips(const Bf16** strips, int next_member, int end_position) const {
    const auto find = [&](const Token& reader, int kv_head, int span) {
      const int first = std::max(span, reader.position + 1 - op_.attention.window);
      for (int strip = 0; strip < kStripsAhead; ++strip)
        strips[strip] = blocks_.strip(reader.table, std::min(first + strip * kLanes, reader.position), kv_head);
    };
    if (next_member < num_members_) find(token(next_member), kv_head_, span_);
    else if (span_ + kSpan < end_position) find(token(0), kv_head_, span_ + kSpan);
    else if (kv_head_ + 1 < op_.attention.num_kv_heads) find(token(0), kv_head_ + 1, 0);
    else if (!is_last_) find(token(num_members_), 0, 0);  // the next team's members follow this one's
    else std::fill_n(strips, kStripsAhead, strips[-1]);
  }

  const Bf16* copy_strip(const int32_t* table, int strip, Range range) {
    const StripShape shape{kLanes, strips_.num_dims};
    Bf16* copy = copies_ + strip * shape.size();
    std::fill_n(copy, shape.size(), 0);
    for (int key = std::max(range.first, strip * kLanes); key < std::min(range.end, (strip + 1) * kLanes); ++key) {
      const Bf16* stored = strip_at(table, span_ + key);
      Bf16 *keys = copy + shape.key(key % kLanes, 0), *values = copy + shape.value(key % kLanes, 0);
      for (int dim = 0; dim < head_dim_; dim += 2) std::memcpy(keys + dim * kLanes, stored + dim, 2 * sizeof(Bf16));
      const Bf16* value = stored + blocks_.value_offset;
      for (int dim = 0; dim < strips_.num_value_dims; ++dim) values[2 * dim] = value[dim];
    }
    return copy;
  }

  void widen_strips(const int32_t* table, Range range) {
    const CodeShape shape{kLanes, blocks_.code_shape.width};
    const auto widen_codes = KVBATON_FOR_FORMAT(coding_, widen_strip);
    const uint8_t* stored[kSpanStrips];
    for (int strip = range.first_strip(); strip < range.end_strip() && blocks_.in_place; ++strip)
      stored[strip] = codes_at(table, span_ + strip * kLanes);
    for (int strip = range.first_strip(), fetched = strip; strip < range.end_strip(); ++strip) {
      const int first = strip * kLanes, end = std::min(range.end, first + kLanes);
      alignas(64) uint8_t gathered[kLanes * (2 * kMaxHeadDim + 4)];
      if (blocks_.in_place) {
        for (; fetched < std::min(strip + kStripsAhead, range.end_strip()); ++fetched)
          for (int line = 0; line < shape.num_bytes(); line += 64) prefetch(uintptr_t(stored[fetched] + line));
      } else {
        std::fill_n(gathered, shape.num_bytes(), 0);
        for (int key = std::max(range.first, first); key < end; ++key)
          put_codes(gathered, shape, key - first, codes_at(table, span_ + key));
        stored[strip] = gathered;
      }
      Bf16* copy = copies_ + 2 * first * head_dim_;
      widen_codes(stored[strip], head_dim_, end - first, copy);
      strips_.at[strip] = copy;
      rope_strips_.at[strip] = rope_table_ + size_t(span_ + first) * head_dim_;
    }
  }

  void attend_tile(int first_row, int num_rows, bool cold) {
    Range seen[kTileRows], all;
    for (int row = 0; row < num_rows; ++row) all.include(seen[row] = seen_by((first_row + row) / num_heads_));
    if (all.empty()) return;
    alignas(64) float scores[kTileRows * kScoreStride];
    alignas(64) Operand weights[kTileRows * kScoreStride];
    float decays[kTileRows];
    with_rows<Score>(num_rows, queries_ + first_row * kQueryStride, strips_, all, cold, &scores[0]);
    Softmax* softmaxes = softmaxes_ + first_row;
    if (coding_.bits) {
      with_rows<Score>(num_rows, center_queries_ + first_row * kQueryStride, rope_strips_, all, false, &scores[0]);
      if (span_ == 0 && all.first == 0)
        for (int row = 0; row < num_rows; ++row) scores[row * kScoreStride] += softmaxes[row].first_extra;
    }
    for (int row = 0; row < num_rows; ++row)
      decays[row] = softmaxes[row].rescale(scores + row * kScoreStride, all, seen[row]);
    float* sums = sums_ + first_row * sums_stride_;
    for (int row = 0; row < num_rows; ++row) {
      softmaxes[row].weigh(scores + row * kScoreStride, all, weights + row * kScoreStride);
      if (decays[row] == 1) continue;
      for (float *part = sums + row * sums_stride_, *end = part + sums_stride_; part < end; part += kLanes)
        store(part, load<Floats>(part) * decays[row]);
    }
    with_rows<Mix>(num_rows, &weights[0], strips_, all, cold, sums, sums_stride_);
  }

  const Op& op_;
  const Coding coding_;
  const Bf16* rope_table_;
  const float* rope_shares_;
  const float rope_scale_;
  const Blocks blocks_;
  const Disk disk_;
  const Token* tokens_;
  const int32_t *members_, *rows_;
  const int num_members_;
  const bool is_last_;                                      // of the batch's teams
  const int kv_head_, num_heads_, head_dim_, sums_stride_;  // num_heads_ is for each KV head
  int span_ = 0;                                            // the position at which the span starts
  bool in_sinks_ = false;
  Strips strips_, rope_strips_;
  Bf16 *staging_, *copies_;
  Softmax* softmaxes_;
  Operand* queries_;
  Operand* center_queries_;  // for quantized KV: times the rope table, they give the centers' share of the scores
  float* sums_;
};
