// The Python module: picks a vector path, checks each batch against the pool, and replays ops without the GIL.
// One thread at a time may use an engine. `_native.pyi` has the signatures.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>

#include "engine.h"

namespace kvbaton {
namespace {

constexpr char kCapsule[] = "kvbaton.Engine";
// The query heads in a team: enough to repay reading a span's keys, and few enough to stay cached.
constexpr int kTeamRows = 96;

// Best first.
std::vector<const Path*> usable_paths() {
  std::vector<const Path*> paths;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef KVBATON_EMULATE_BF16
  const bool bf16 = true;
#else
  const bool bf16 = __builtin_cpu_supports("avx512bf16");
#endif
  if (avx512 && bf16) paths.push_back(&avx512_bf16_path);
  if (avx512) paths.push_back(&avx512_path);
  if (avx2) paths.push_back(&avx2_path);
#endif
  paths.push_back(&portable_path);
  return paths;
}

// A "y*" argument, seen as an array.
template <class Item>
struct Array {
  Py_buffer view{};

  ~Array() { PyBuffer_Release(&view); }
  const Item* begin() const { return static_cast<const Item*>(view.buf); }
  const Item* end() const { return begin() + size(); }
  int size() const { return int(view.len / sizeof(Item)); }
  const Item& operator[](int index) const { return begin()[index]; }
};

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// An "O&" converter.
int to_engine(PyObject* capsule, void* engine) {
  return (*static_cast<Engine**>(engine) = static_cast<Engine*>(PyCapsule_GetPointer(capsule, kCapsule))) != nullptr;
}

void form_teams(Engine& engine, const Array<int32_t>& row_starts) {
  Batch& batch = engine.batch;
  const Model& model = engine.model;
  const auto first_block = [&](int token) { return batch.tokens[token].table[0]; };
  std::vector<int> rows(row_starts.size() - 1);
  std::iota(rows.begin(), rows.end(), 0);
  std::stable_sort(rows.begin(), rows.end(),
                   [&](int a, int b) { return first_block(row_starts[a]) < first_block(row_starts[b]); });
  // Teams shrink until every thread can have a few tasks. Four tokens fill whole tiles for most head counts.
  const int fair_share = int(batch.tokens.size()) * model.num_kv_heads / (3 * engine.threads.size());
  const int limit = std::max(1, std::min(kTeamRows * model.num_kv_heads / model.num_heads, round_up(fair_share, 4)));
  batch.order.clear();
  batch.team_starts.clear();
  for (const int row : rows) {
    for (int token = row_starts[row]; token < row_starts[row + 1]; ++token) {
      const int index = int(batch.order.size());
      if (index == 0 || index - batch.team_starts.back() == limit ||
          first_block(token) != first_block(batch.order.back()))
        batch.team_starts.push_back(index);
      batch.order.push_back(token);
    }
  }
  batch.team_starts.push_back(int(batch.order.size()));
}

PyObject* paths(PyObject*) {
  PyObject* lanes_by_name = PyDict_New();
  for (const Path* path : usable_paths()) {
    PyObject* lanes = PyLong_FromLong(path->lanes);
    if (lanes_by_name && (!lanes || PyDict_SetItemString(lanes_by_name, path->name, lanes) < 0))
      Py_CLEAR(lanes_by_name);
    Py_XDECREF(lanes);
  }
  return lanes_by_name;
}

PyObject* create(PyObject* args) {
  const char* name;
  int num_threads;
  Model model;
  Array<float> frequencies;
  if (!PyArg_ParseTuple(args, "siiiiiiffy*", &name, &num_threads, &model.num_heads, &model.num_kv_heads,
                        &model.head_dim, &model.block_size, &model.vocab_size, &model.norm_eps, &model.rope_scale,
                        &frequencies.view))
    return nullptr;
  require(num_threads > 0, "there must be at least one thread");
  require(model.head_dim <= kMaxHeadDim && model.head_dim == 2 * frequencies.size(), "head_dim is not supported");
  model.rope_frequencies.assign(frequencies.begin(), frequencies.end());
  for (const Path* path : usable_paths()) {
    if (path->name != std::string(name)) continue;
    auto engine = std::make_unique<Engine>(*path, model, num_threads);
    PyObject* capsule = PyCapsule_New(engine.get(), kCapsule, [](PyObject* owner) {
      delete static_cast<Engine*>(PyCapsule_GetPointer(owner, kCapsule));
    });
    if (capsule) engine.release();
    return capsule;
  }
  throw std::invalid_argument("this machine cannot run that vector path");
}

PyObject* attach(PyObject* args) {
  Engine* engine;
  unsigned long long address;
  Py_ssize_t num_blocks, block_bytes;
  Coding coding;
  if (!PyArg_ParseTuple(args, "O&Knn|ipiif", to_engine, &engine, &address, &num_blocks, &block_bytes, &coding.bits,
                        &coding.floating, &coding.hadamard_size, &coding.num_tries, &coding.ratio))
    return nullptr;
  engine->pool = {reinterpret_cast<Bf16*>(address), size_t(num_blocks), block_bytes / sizeof(Bf16), coding};
  Py_RETURN_NONE;
}

// The arrays are those of a `Batch`, whose shapes agree by construction. The ids in them come from further away.
PyObject* prepare(PyObject* args) {
  Engine* engine;
  Array<int32_t> ids, positions, row_starts, tables, outputs;
  if (!PyArg_ParseTuple(args, "O&y*y*y*y*y*", to_engine, &engine, &ids.view, &positions.view, &row_starts.view,
                        &tables.view, &outputs.view))
    return nullptr;
  const int num_rows = row_starts.size() - 1;
  require(num_rows > 0 && ids.size() > 0, "the batch is empty");
  for (const int32_t id : ids)
    require(id >= 0 && id < engine->model.vocab_size, "a token id is outside the vocabulary");
  for (const int32_t position : positions) require(position >= 0, "a position is negative");
  for (const int32_t block : tables) require(size_t(block) < engine->pool.num_blocks, "a block is outside the pool");
  Batch& batch = engine->batch;
  batch.tables.assign(tables.begin(), tables.end());
  batch.outputs.assign(outputs.begin(), outputs.end());
  batch.tokens.clear();
  for (int row = 0; row < num_rows; ++row) {
    const int32_t* table = &batch.tables[size_t(row) * (tables.size() / num_rows)];
    for (int token = row_starts[row]; token < row_starts[row + 1]; ++token)
      batch.tokens.push_back({ids[token], positions[token], table, token + 1 == row_starts[row + 1]});
  }
  // A speculated guess is a row of its own. The token before it must not clear its slot from another thread.
  const int size = engine->model.block_size;
  for (int row = 1; row < num_rows; ++row) {
    Token &last = batch.tokens[row_starts[row] - 1], &next = batch.tokens[row_starts[row]];
    if (next.position == last.position + 1 && next.table[last.position / size] == last.table[last.position / size])
      last.ends_row = false;
  }
  form_teams(*engine, row_starts);
  Py_RETURN_NONE;
}

PyObject* run(PyObject* args) {
  Engine* engine;
  Array<char> ops;
  int num_rows;
  if (!PyArg_ParseTuple(args, "O&y*i", to_engine, &engine, &ops.view, &num_rows)) return nullptr;
  require(ops.size() % sizeof(Op) == 0, "the native kernels were built from other sources: reinstall kvbaton");
  {
    const WithoutGil unlocked;
    for (const char* packed = ops.begin(); packed < ops.end() && num_rows > 0; packed += sizeof(Op)) {
      Op op;
      std::memcpy(&op, packed, sizeof op);
      engine->path.execute(*engine, op, num_rows);
      if (op.kind == Kind::keep) num_rows = int(engine->batch.outputs.size());
    }
  }
  Py_RETURN_NONE;
}

template <PyObject* (*Function)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* args) {
  try {
    return Function(args);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef methods[] = {
    {"paths", guarded<paths>, METH_VARARGS, "The lanes of each vector path that this machine can run, best first."},
    {"create", guarded<create>, METH_VARARGS, "A new engine, with its own threads."},
    {"attach", guarded<attach>, METH_VARARGS, "Give an engine its KV pool."},
    {"prepare", guarded<prepare>, METH_VARARGS, "Set the batch that ops work on."},
    {"run", guarded<run>, METH_VARARGS, "Execute packed ops."},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kvbaton

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&kvbaton::module); }
