// What the Python module and the kernels of every vector path share.
//
// Every standard header is included here, before a path switches its instructions on. Otherwise the linker could pick
// a copy of some library function that this machine cannot run.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <system_error>
#include <type_traits>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif
#endif

#include "threads.h"

#define KVBATON_INLINE inline __attribute__((always_inline))
#define KVBATON_PRAGMA(text) _Pragma(#text)
#define KVBATON_UNROLL KVBATON_PRAGMA(GCC unroll 16)
#if defined(__clang__)
#define KVBATON_TARGET(features) \
  KVBATON_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define KVBATON_END_TARGET KVBATON_PRAGMA(clang attribute pop)
#else
#define KVBATON_TARGET(features)   \
  KVBATON_PRAGMA(GCC push_options) \
  KVBATON_PRAGMA(GCC target(features))
#define KVBATON_END_TARGET KVBATON_PRAGMA(GCC pop_options)
#endif

namespace kvbaton {

using Bf16 = uint16_t;

constexpr int kMaxHeadDim = 576;  // runtime/selection.py sends larger heads to the reference backend

enum class Kind : int32_t {
  angles,
  embed,
  linear,
  gated_linear,
  add_linear,
  append,
  attend,
  keep,
  lookup,
  copy,
  add,
  route,
  gated_experts,
  experts,
  mix,
  by_head,
  by_adapter,
  norm,
  multiply_gated,
  multiply_sigmoid,
  rotate,
  append_latent,
  recur,
  sketch,
};

// One layer's attention, as `AttentionSpec` of model/spec.py has it.
struct Attention {
  int32_t num_heads, num_kv_heads, head_dim;
  int32_t rope;  // an index into Engine::ropes
  int32_t window, sink_tokens;
  int32_t group;  // of layers, whose table it uses
  int32_t latent_width, value_norm;  // the first is 0 unless attention is latent
  int32_t sparse_blocks, latest_blocks;  // as `Sparsity` of kv/sparse.py has them, or 0 if every token reads all
  float score_divisor;

  int value_dim() const { return latent_width ? latent_width : head_dim; }
};

// As `GateSpec` has it.
struct Gate {
  float slope, cubic, limit, up_offset;
};

// As `ExpertsSpec` has it.
struct Router {
  int32_t num_experts, num_chosen, num_groups, num_chosen_groups, sigmoid, normalizes;
  float scale;
};

// As `Recurrence` and `DeltaNetSpec` have it.
struct DeltaNet {
  const float *conv, *log_rates, *decay_biases;
  const float* factors;  // [rows, b and then a]
  int32_t num_key_heads, num_value_heads, key_dim, value_dim, conv_width;
  int32_t first_head, head_size;  // where its heads' states begin among a sequence's, and the floats in each
};

// How a product's weights are kept, as `PackedMatrix` has it.
struct Storage {
  const int32_t* input_order;  // [matrices, depth], or null
  int32_t depth, bits, floating, group_size;  // without bits, they are bfloat16
};

// What adapters add to a product, as `PackedLowRank` has it.
struct LowRank {
  const float* inputs;  // [rows, width]: each row times its adapter's `a`. Null if no adapter changes the matrix
  const Bf16* panels;
  const int32_t* first_inputs;  // [adapters, panels]
  int32_t width, depth;
};

// One recorded call, as ops.py packs it. An op carries every shape that it needs, so the engine knows no model and
// layers may differ. A kind ignores what it does not use.
struct Op {
  const float* x;  // [rows, x_width]
  float* out;      // [rows, out_width]
  const char* panels;
  const float* bias;  // a product's, a router's choice bias, or attention's sink logits
  const float* norm;
  const float* key_norm;
  const float* statistics;  // the layer's, if KV is quantized
  const float* expert_scales;
  float* log_totals;     // [rows, heads], if wanted: in base 2, of each softmax's sum
  uint8_t* sketches;     // the layer's, if its attention is sparse
  int64_t layer_offset;  // where the layer's KV starts in a block, in bytes
  Kind kind;
  int32_t x_width, out_width, vocab_size;
  float norm_eps, scale;
  Attention attention;
  Gate gate;
  Router router;
  DeltaNet delta_net;
  Storage storage;
  LowRank low_rank;

  bool is_gated() const { return kind == Kind::gated_linear || kind == Kind::gated_experts; }
};

// A rotary embedding, and the angles that the layers which use it share.
struct Rope {
  std::vector<float> frequencies;  // radians per position, for each pair of dims
  float scale;                     // of the pairs that turn
  std::vector<float> shares;       // for each dim, its own scale over that one
  std::vector<float> angles;  // for each token of the batch, the cosine of every pair and then the sines
  std::vector<Bf16> table;    // for quantized KV: the same for every position so far, laid out as the keys of strips

  int num_dims() const { return 2 * int(frequencies.size()); }
  const float* angles_of(int token) const { return &angles[size_t(token) * num_dims()]; }
};

// As `Codec` of backends/codec.py has them. Without bits, KV is bfloat16.
struct Coding {
  int bits = 0, floating = 0, hadamard_size = 0, num_tries = 0;
  float ratio = 0;
};

// The blocks whose ids follow the pool's, as `Overflow` of backends/overflow.py has them.
struct Overflow {
  Bf16* data = nullptr;
  size_t num_blocks = 0;
  int file = -1;  // if they are on disk. They are then written through `data`, and read from this
};

// How far apart a token's KV lies from the next token's and the next head's, and its value from its key, in the blocks
// of a torch backend. They are all 0 in this backend's own.
struct Strides {
  size_t token = 0, head = 0, value = 0;
};

struct Pool {
  Bf16* data = nullptr;
  size_t num_blocks = 0, block_elements = 0;
  int block_size = 0;
  Coding coding;
  Overflow overflow;
  Strides strides;
};

struct Token {
  int32_t id, position;
  const int32_t* table;  // its row's blocks, for the first group of layers
  bool ends_row;         // no token of the batch has the next slot
  bool is_sparse;
  int32_t adapter;       // 0 is none
};

struct Batch {
  std::vector<Token> tokens;
  std::vector<int32_t> tables, outputs, row_starts;
  std::vector<int32_t> states;  // [rows, blocks]
  std::vector<int32_t> unsketched;  // the blocks that sparse tokens choose from, and whose sketches are yet to be made
  size_t group_stride = 0;  // from a row's table to its table for the next group
  // The tokens again, with rows that start on the same block side by side, and where each team of them starts.
  // A team attends together, so that a block which its tokens share is read once.
  std::vector<int32_t> order, team_starts;
  int max_team_size = 0;  // what team_starts was made for, or 0 if it is yet to be made

  int32_t first_block(int token) const { return tokens[token].table[0]; }

  // Of a row of a product, which has a row for each token or else for each output.
  int32_t adapter_of(int row, int num_rows) const {
    return tokens[size_t(num_rows) == tokens.size() ? row : outputs[row]].adapter;
  }

  // Layers with equal heads ask for the same size, so a batch's teams are normally formed once.
  void form_teams(int max_size) {
    if (max_size == max_team_size) return;
    team_starts.assign(1, 0);
    for (int index = 1; index < int(order.size()); ++index) {
      const bool is_full = index - team_starts.back() == max_size;
      const bool is_alone = tokens[order[index]].is_sparse || tokens[order[index - 1]].is_sparse;
      if (is_full || is_alone || first_block(order[index]) != first_block(order[index - 1]))
        team_starts.push_back(index);
    }
    team_starts.push_back(int(order.size()));
    max_team_size = max_size;
  }
};

// The rows of a product with several matrices, sorted by the one that they meet: an expert's, a head's or an adapter's.
struct Grouping {
  std::vector<int32_t> starts;  // each matrix's first place, and then the end
  std::vector<int32_t> rows;    // of the input, at each place

  // A counting sort of `count` items. Calls placed(item, place), which returns the item's row.
  template <class MatrixOf, class Placed>
  void sort(int count, const MatrixOf& matrix_of, const Placed& placed) {
    starts.clear();
    for (int item = 0; item < count; ++item) {
      if (size_t(matrix_of(item)) + 2 > starts.size()) starts.resize(matrix_of(item) + 2);
      ++starts[matrix_of(item)];
    }
    for (size_t matrix = 1; matrix < starts.size(); ++matrix) starts[matrix] += starts[matrix - 1];
    // Each entry is now its matrix's end, and comes down to its start as the places are filled from the back.
    rows.resize(count);
    for (int item = count - 1; item >= 0; --item) {
      const int place = --starts[matrix_of(item)];
      rows[place] = placed(item, place);
    }
  }
};

// What the last router chose. The products of experts have a row for each choice, sorted by expert.
struct Routing {
  struct Choice {
    int32_t expert, row;
    float weight;
  };
  std::vector<Choice> choices;  // each token's in turn, best first
  Grouping by_expert;
  std::vector<float> merits;  // working memory
};

// Rows of a product that one thread copies at a time. They all meet the same matrix.
struct Band {
  int matrix, first_row, num_rows;
};

// One thread's working memory. It grows only between jobs, since a task must not throw.
struct alignas(128) Scratch {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines;
  std::vector<float> merits;  // of the blocks that a sparse token chooses from
  std::vector<int32_t> indices;
  int holds = -1;  // which of the job's inputs it has a copy of
};

struct Engine;

struct Path {
  const char* name;
  int lanes;
  void (*execute)(Engine&, const Op&, int num_rows);
};
extern const Path avx512_bf16_path, avx512_path, avx2_path, portable_path;

struct Engine {
  Engine(const Path& path, int num_threads, std::shared_ptr<Cores> cores)
      : path(path), threads(num_threads, cores), scratch(num_threads) {}

  void reserve_scratch(size_t num_bytes) {
    for (Scratch& own : scratch) {
      if (own.lines.size() * sizeof(Scratch::Line) < num_bytes) own.lines.resize(num_bytes / sizeof(Scratch::Line) + 1);
      own.holds = -1;
    }
  }

  // Calls body(row) for every row, in runs that are worth handing to another thread.
  template <class Body>
  void for_rows(int num_rows, const Body& body) {
    const int run = std::clamp(num_rows / threads.size(), 2, 16);
    threads.run((num_rows + run - 1) / run, [&](int task, int) {
      for (int row = task * run; row < std::min(num_rows, (task + 1) * run); ++row) body(row);
    });
  }

  const Path& path;
  Pool pool;
  Batch batch;
  Routing routing;
  Grouping grouping;  // of the product under way, by head or by adapter
  std::vector<Band> bands;
  std::vector<int32_t> choices;  // [tokens, KV heads, blocks], for the sparse tokens of the attention under way
  std::vector<Rope> ropes;
  Threads threads;
  std::vector<Scratch> scratch;
  std::atomic<int> read_error{0};  // the errno of a task that could not read the overflow
};

// Python sees a ValueError. Never call it from a task.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

#ifdef __aarch64__
inline bool has_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

}  // namespace kvbaton
