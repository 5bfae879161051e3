// A DeltaNet between its projections, as `DeltaNetSpec` writes it. A task is one value head of one row.
//
// Tokens go through the state one at a time, in prefill too, so a chunk's end changes no bit. The columns of S never
// meet, so each strip of kLanes columns takes a run of tokens while it is in the first-level cache. A head's state is
//
//   S        [strip][key dim][the strip's columns]
//   inputs   [conv_width - 1 tokens][q, k and v], from before the convolution

constexpr int kRunTokens = 16;
constexpr int kChains = 4;  // a sum over the key dims is split so, or each term would wait for the last

class Recurrence {
 public:
  static size_t scratch_bytes(const DeltaNet& net) {
    const size_t width = 2 * net.key_dim + net.value_dim;
    return (2 * kRunTokens + net.conv_width) * width * sizeof(float);
  }

  Recurrence(const Op& op, int head, float* state, Scratch& scratch)
      : op_(op),
        net_(op.delta_net),
        head_(head),
        width_(2 * net_.key_dim + net_.value_dim),
        num_earlier_(net_.conv_width - 1),
        memory_(state),
        earlier_(state + net_.key_dim * net_.value_dim),
        convolved_(reinterpret_cast<float*>(scratch.lines.data())),
        inputs_(convolved_ + kRunTokens * width_) {
    const int key_head = head / (net_.num_value_heads / net_.num_key_heads), keys = net_.num_key_heads * net_.key_dim;
    parts_[0] = {key_head * net_.key_dim, 0, net_.key_dim};
    parts_[1] = {keys + key_head * net_.key_dim, net_.key_dim, net_.key_dim};
    parts_[2] = {2 * keys + head * net_.value_dim, 2 * net_.key_dim, net_.value_dim};
    num_channels_ = 2 * keys + net_.num_value_heads * net_.value_dim;
  }

  void run(int first, int end) {
    for (; first < end; first += kRunTokens) {
      const int count = std::min(kRunTokens, end - first);
      convolve(first, count);
      for (int token = 0; token < count; ++token) prepare(first + token, token);
      for (int column = 0; column < net_.value_dim; column += kLanes) {
        const int num_columns = net_.value_dim - column;
        if (num_columns >= kLanes) update_strip(column, std::integral_constant<int, kLanes>(), first, count);
        else update_strip(column, num_columns, first, count);
      }
      for (int token = 0; token < count; ++token) finish(first + token);
    }
  }

 private:
  // The head's q, k or v: where it is among all channels, and among the head's own.
  struct Part {
    int channel, own, size;
  };

  const float* projections(int row) const { return op_.x + size_t(row) * op_.x_width; }
  float* result(int row) const { return op_.out + size_t(row) * op_.out_width + head_ * net_.value_dim; }

  void convolve(int first, int count) {
    std::copy_n(earlier_, num_earlier_ * width_, inputs_);
    for (int token = 0; token < count; ++token) {
      for (const Part& part : parts_) {
        float* window = inputs_ + token * width_ + part.own;
        std::copy_n(projections(first + token) + part.channel, part.size, window + num_earlier_ * width_);
        for (int dim = 0; dim < part.size; dim += kLanes) {
          const int left = part.size - dim;
          Floats sum{};
          for (int tap = 0; tap < net_.conv_width; ++tap) {
            const Floats weights = load_first(net_.conv + tap * num_channels_ + part.channel + dim, left);
            sum = fma(weights, load_first(window + tap * width_ + dim, left), sum);
          }
          store_first(convolved_ + token * width_ + part.own + dim, sum / inverse_sigmoid(sum), left);
        }
      }
    }
    std::copy_n(inputs_ + count * width_, num_earlier_ * width_, earlier_);
  }

  // Scales q and k, and finds the token's two factors. Doubles hide the differences between math libraries.
  void prepare(int row, int token) {
    const int size = net_.key_dim;
    float *q = convolved_ + token * width_, *k = q + size;
    const float q_scale = inverse_rms(q, size, 1e-6f / size) / size;
    const float k_scale = inverse_rms(k, size, 1e-6f / size) / std::sqrt(float(size));
    for (int dim = 0; dim < size; ++dim) q[dim] *= q_scale, k[dim] *= k_scale;

    const float* b = net_.factors + size_t(row) * 2 * net_.num_value_heads + head_;
    const double a = b[net_.num_value_heads] + net_.decay_biases[head_];
    const double softplus = a > 20 ? a : std::log1p(std::exp(a));
    const double decay = std::exp(-std::exp(double(net_.log_rates[head_])) * softplus);
    decays_[token] = decay < 1e-20 ? 0 : float(decay);  // or products with it would be subnormal, and slow
    strengths_[token] = float(1 / (1 + std::exp(-double(*b))));
  }

  // Sums term(dim, sum so far) over the key dims.
  template <class Term>
  KVBATON_INLINE Floats over_key_dims(const Term& term) const {
    Floats sums[kChains] = {};
    const int size = net_.key_dim;
    int dim = 0;
    for (; dim + kChains <= size; dim += kChains)
      KVBATON_UNROLL for (int chain = 0; chain < kChains; ++chain) sums[chain] = term(dim + chain, sums[chain]);
    for (; dim < size; ++dim) sums[0] = term(dim, sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  template <class Count>
  void update_strip(int column, Count num_columns, int first, int count) {
    float* strip = memory_ + column * net_.key_dim;
    for (int token = 0; token < count; ++token) {
      const float *q = convolved_ + token * width_, *k = q + net_.key_dim, *v = k + net_.key_dim;
      const Floats decay = splat(decays_[token]);
      const Floats expected = over_key_dims([&](int dim, Floats sum) {
        return fma(splat(k[dim]), load_first(strip + dim * num_columns, num_columns), sum);
      });
      const Floats change = (load_first(v + column, num_columns) - decay * expected) * strengths_[token];
      const Floats found = over_key_dims([&](int dim, Floats sum) {
        const Floats updated = fma(splat(k[dim]), change, decay * load_first(strip + dim * num_columns, num_columns));
        store_first(strip + dim * num_columns, updated, num_columns);
        return fma(splat(q[dim]), updated, sum);
      });
      store_first(result(first + token) + column, found, num_columns);
    }
  }

  void finish(int row) {
    const int size = net_.value_dim;
    float* out = result(row);
    const float* z = projections(row) + num_channels_ + head_ * size;
    normalize(out, size, op_.norm, op_.norm_eps);
    for (int dim = 0; dim < size; dim += kLanes) {
      const Floats gates = load_first(z + dim, size - dim);
      store_first(out + dim, load_first(out + dim, size - dim) * gates / inverse_sigmoid(gates), size - dim);
    }
  }

  const Op& op_;
  const DeltaNet net_;
  const int head_, width_, num_earlier_;
  float *const memory_, *const earlier_;
  float *const convolved_, *const inputs_;  // of a run of tokens. The inputs begin with the earlier ones
  Part parts_[3];
  int num_channels_;
  float decays_[kRunTokens], strengths_[kRunTokens];
};

// Each row of op.x has a token's q, k, v and z.
inline void recur(Engine& engine, const Op& op) {
  const DeltaNet& net = op.delta_net;
  const Batch& batch = engine.batch;
  const Pool& pool = engine.pool;
  const int num_rows = int(batch.row_starts.size()) - 1, num_blocks = int(batch.states.size()) / num_rows;
  const int heads_per_block = int(pool.block_elements * sizeof(Bf16) / (net.head_size * sizeof(float)));
  require(net.first_head + net.num_value_heads <= num_blocks * heads_per_block, "a row lacks blocks for its state");
  engine.reserve_scratch(Recurrence::scratch_bytes(net));
  // Heads come first, so that the threads share a long chunk evenly.
  engine.threads.run(net.num_value_heads * num_rows, [&](int task, int thread) {
    const int head = task / num_rows, row = task % num_rows, place = net.first_head + head;
    const size_t block = batch.states[row * num_blocks + place / heads_per_block];
    float* state = reinterpret_cast<float*>(pool.data + block * pool.block_elements);
    state += size_t(place % heads_per_block) * net.head_size;
    if (batch.tokens[batch.row_starts[row]].position == 0) std::fill_n(state, net.head_size, 0.0f);
    Recurrence(op, head, state, engine.scratch[thread]).run(batch.row_starts[row], batch.row_starts[row + 1]);
  });
}
