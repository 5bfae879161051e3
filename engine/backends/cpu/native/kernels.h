// The kernels, written once and compiled for each vector path. A path includes this inside its own namespace, having
// defined:
//
//   kLanes, Floats       the width of a vector, and a vector of that many floats
//   kTileRows            how many rows of two vectors of sums fit in the registers
//   fma(a, b, c)         a * b + c
//   KVBATON_AVX          if it has AVX2's integer instructions at that width
//   KVBATON_DOT_PAIRS    if it multiplies bfloat16 pairs itself, with dot_pairs() and to_bf16()
//   KVBATON_FUSED_PAIRS  if it is to get the bits of those two from float32 arithmetic
//
// Every result is a chain of operations in an order that is fixed by the model's shape and the token's position. Rows,
// threads and tiles only decide which chains run side by side, so they cannot change a bit. For the same reason the
// compiler must neither fuse nor reorder arithmetic: see the flags in setup.py.

// clang-format off
#include "vectors.h"
#include "tile.h"
#include "product.h"
#include "panels.h"
#include "integers.h"
#include "adapters.h"
#include "linear.h"
#include "experts.h"
#include "codes.h"
#include "blocks.h"
#include "disk.h"
#include "span.h"
#include "team.h"
#include "sketches.h"
#include "sparse.h"
#include "attention.h"
#include "delta_net.h"
// clang-format on

// Moves the rows that are outputs to the front. They are in rising order, so none is overwritten before it is moved.
inline void keep(const Batch& batch, const Op& op) {
  const size_t width = op.out_width;
  for (size_t row = 0; row < batch.outputs.size(); ++row)
    std::memmove(op.out + row * width, op.out + batch.outputs[row] * width, width * sizeof(float));
}

// out += scale * x, with x normalized first if there is a norm.
inline void add(Engine& engine, const Op& op, int num_rows) {
  const int width = op.out_width;
  engine.for_rows(num_rows, [&](int row) {
    const float* x = op.x + size_t(row) * width;
    float* out = op.out + size_t(row) * width;
    const Floats scale = splat(op.norm ? op.scale * inverse_rms(x, width, op.norm_eps) : op.scale);
    for (int column = 0; column < width; column += kLanes) {
      const int count = width - column;
      Floats part = load_first(x + column, count);
      if (op.norm) part *= load_first(op.norm + column, count);
      store_first(out + column, fma(part, scale, load_first(out + column, count)), count);
    }
  });
}

inline void norm(Engine& engine, const Op& op, int num_rows) {
  engine.for_rows(num_rows, [&](int row) {
    normalize(op.out + size_t(row) * op.out_width, op.out_width, op.norm, op.norm_eps);
  });
}

// op.x has the gates.
inline void multiply(Engine& engine, const Op& op, int num_rows) {
  engine.for_rows(num_rows, [&](int row) {
    const float* x = op.x + size_t(row) * op.x_width;
    float* out = op.out + size_t(row) * op.out_width;
    for (int column = 0; column < op.out_width; column += kLanes) {
      const int count = op.out_width - column;
      const Floats gates = op.x_width == 1 ? splat(x[0]) : load_first(x + column, count);
      const Floats ups = load_first(out + column, count);
      const bool is_gated = op.kind == Kind::multiply_gated;
      store_first(out + column, is_gated ? gated(op.gate, gates, ups) : ups / inverse_sigmoid(gates), count);
    }
  });
}

inline void execute(Engine& engine, const Op& op, int num_rows) {
  switch (op.kind) {
    case Kind::angles: return compute_angles(engine, op, num_rows);
    case Kind::embed: return embed(engine, op, num_rows);
    case Kind::linear:
    case Kind::gated_linear:
    case Kind::gated_experts:
    case Kind::experts:
    case Kind::by_head:
    case Kind::by_adapter:
    case Kind::add_linear: return linear(engine, op, num_rows);
    case Kind::add: return add(engine, op, num_rows);
    case Kind::norm: return norm(engine, op, num_rows);
    case Kind::multiply_gated:
    case Kind::multiply_sigmoid: return multiply(engine, op, num_rows);
    case Kind::route: return route(engine, op, num_rows);
    case Kind::mix: return mix(engine, op, num_rows);
    case Kind::append: return rotate_and_append(engine, op, num_rows);
    case Kind::rotate: return rotate_queries(engine, op, num_rows);
    case Kind::append_latent: return append_latent(engine, op, num_rows);
    case Kind::recur: return recur(engine, op);
    case Kind::sketch: return sketch(engine, op);
    case Kind::attend: return attend(engine, op);
    case Kind::keep: return keep(engine.batch, op);
    case Kind::copy: return void(std::copy_n(op.x, size_t(num_rows) * op.x_width, op.out));
    case Kind::lookup: return lookup(engine, op, num_rows);
  }
}
