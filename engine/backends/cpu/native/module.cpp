// The Python module: picks a vector path, checks each batch against the pool, and replays ops without the GIL.
// One thread at a time may use an engine. `_native.pyi` has the signatures.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "engine.h"

namespace kvbaton {
namespace {

using SharedCores = std::shared_ptr<Cores>;  // by a model's engine and its draft model's

template <class Object>
constexpr const char* kCapsule = std::is_same_v<Object, Engine> ? "kvbaton.Engine" : "kvbaton.Cores";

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

template <class Object>
PyObject* to_capsule(std::unique_ptr<Object> object) {
  PyObject* capsule = PyCapsule_New(object.get(), kCapsule<Object>, [](PyObject* owner) {
    delete static_cast<Object*>(PyCapsule_GetPointer(owner, kCapsule<Object>));
  });
  if (capsule) object.release();
  return capsule;
}

// An "O&" converter.
template <class Object>
int from_capsule(PyObject* capsule, void* object) {
  void* pointer = PyCapsule_GetPointer(capsule, kCapsule<Object>);
  *static_cast<Object**>(object) = static_cast<Object*>(pointer);
  return pointer != nullptr;
}
constexpr auto to_engine = from_capsule<Engine>;
constexpr auto to_cores = from_capsule<SharedCores>;

// Lists the tokens so that rows which start on the same block are side by side.
void order_tokens(Batch& batch, const Array<int32_t>& row_starts) {
  std::vector<int> rows(row_starts.size() - 1);
  std::iota(rows.begin(), rows.end(), 0);
  std::stable_sort(rows.begin(), rows.end(),
                   [&](int a, int b) { return batch.first_block(row_starts[a]) < batch.first_block(row_starts[b]); });
  batch.order.clear();
  for (const int row : rows)
    for (int token = row_starts[row]; token < row_starts[row + 1]; ++token) batch.order.push_back(token);
  batch.max_team_size = 0;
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

PyObject* share_cores(PyObject* args) {
  int file, num_cores;
  if (!PyArg_ParseTuple(args, "ii", &file, &num_cores)) return nullptr;
  require(num_cores > 0, "there must be at least one core");
  return to_capsule(std::make_unique<SharedCores>(std::make_shared<Cores>(file, num_cores)));
}

PyObject* core_time(PyObject* args) {
  SharedCores* cores;
  if (!PyArg_ParseTuple(args, "O&", to_cores, &cores)) return nullptr;
  return PyFloat_FromDouble((*cores)->core_time_s());
}

PyObject* core_part(PyObject* args) {
  SharedCores* cores;
  if (!PyArg_ParseTuple(args, "O&", to_cores, &cores)) return nullptr;
  return PyFloat_FromDouble((*cores)->part());
}

PyObject* hold_cores(PyObject* args) {
  SharedCores* cores;
  double seconds;
  if (!PyArg_ParseTuple(args, "O&d", to_cores, &cores, &seconds)) return nullptr;
  (*cores)->hold(seconds);
  Py_RETURN_NONE;
}

PyObject* create(PyObject* args) {
  const char* name;
  int num_threads;
  SharedCores unshared, *cores = &unshared;
  if (!PyArg_ParseTuple(args, "si|O&", &name, &num_threads, to_cores, &cores)) return nullptr;
  require(num_threads > 0, "there must be at least one thread");
  for (const Path* path : usable_paths())
    if (path->name == std::string(name)) return to_capsule(std::make_unique<Engine>(*path, num_threads, *cores));
  throw std::invalid_argument("this machine cannot run that vector path");
}

PyObject* add_rope(PyObject* args) {
  Engine* engine;
  Array<float> frequencies;
  float scale;
  if (!PyArg_ParseTuple(args, "O&y*f", to_engine, &engine, &frequencies.view, &scale)) return nullptr;
  require(2 * frequencies.size() <= kMaxHeadDim, "head_dim is not supported");
  std::vector<float> shares;
  for (int dim = 0; dim < 2 * frequencies.size(); ++dim)
    shares.push_back(frequencies[dim % frequencies.size()] != 0 ? 1 : 1 / scale);
  engine->ropes.push_back({{frequencies.begin(), frequencies.end()}, scale, shares, {}, {}});
  return PyLong_FromSize_t(engine->ropes.size() - 1);
}

PyObject* attach(PyObject* args) {
  Engine* engine;
  unsigned long long address;
  Py_ssize_t num_blocks, block_bytes;
  int block_size;
  Coding coding;
  if (!PyArg_ParseTuple(args, "O&Knni|ipiif", to_engine, &engine, &address, &num_blocks, &block_bytes, &block_size,
                        &coding.bits, &coding.floating, &coding.hadamard_size, &coding.num_tries, &coding.ratio))
    return nullptr;
  engine->pool = {reinterpret_cast<Bf16*>(address), size_t(num_blocks), block_bytes / sizeof(Bf16), block_size, coding,
                  {}, {}};
  Py_RETURN_NONE;
}

PyObject* attach_overflow(PyObject* args) {
  Engine* engine;
  unsigned long long address;
  Py_ssize_t num_blocks, token = 0, head = 0, value = 0;
  int file;
  if (!PyArg_ParseTuple(args, "O&Kni|nnn", to_engine, &engine, &address, &num_blocks, &file, &token, &head, &value))
    return nullptr;
  engine->pool.overflow = {reinterpret_cast<Bf16*>(address), size_t(num_blocks), file};
  engine->pool.strides = {size_t(token), size_t(head), size_t(value)};
  Py_RETURN_NONE;
}

// The arrays are those of a `Batch`, whose shapes agree by construction. The ids in them come from further away,
// so blocks are checked here, and tokens by the op that embeds them.
PyObject* prepare(PyObject* args) {
  Engine* engine;
  Array<int32_t> ids, positions, row_starts, tables, outputs, states, adapters, sparse, unsketched;
  int num_groups;
  if (!PyArg_ParseTuple(args, "O&y*y*y*y*y*y*y*i|y*y*", to_engine, &engine, &ids.view, &positions.view,
                        &row_starts.view, &tables.view, &outputs.view, &states.view, &adapters.view, &num_groups,
                        &sparse.view, &unsketched.view))
    return nullptr;
  const int num_rows = row_starts.size() - 1;
  require(num_rows > 0 && num_groups > 0 && ids.size() > 0, "the batch is empty");
  for (const int32_t position : positions) require(position >= 0, "a position is negative");
  const size_t num_blocks = engine->pool.num_blocks + engine->pool.overflow.num_blocks;
  for (const Array<int32_t>* blocks : {&tables, &unsketched})
    for (const int32_t block : *blocks) require(size_t(block) < num_blocks, "a block is outside the pool");
  for (const int32_t block : states) require(size_t(block) < engine->pool.num_blocks, "a block is outside the pool");
  Batch& batch = engine->batch;
  batch.tables.assign(tables.begin(), tables.end());
  batch.outputs.assign(outputs.begin(), outputs.end());
  batch.row_starts.assign(row_starts.begin(), row_starts.end());
  batch.states.assign(states.begin(), states.end());
  batch.unsketched.assign(unsketched.begin(), unsketched.end());
  batch.group_stride = tables.size() / num_groups;
  batch.tokens.clear();
  for (int row = 0; row < num_rows; ++row) {
    const int32_t* table = &batch.tables[size_t(row) * (batch.group_stride / num_rows)];
    const int32_t adapter = adapters.size() ? adapters[row] : 0;
    const bool is_sparse = sparse.size() && sparse[row];
    for (int token = row_starts[row], end = row_starts[row + 1]; token < end; ++token)
      batch.tokens.push_back({ids[token], positions[token], table, token + 1 == end, is_sparse, adapter});
  }
  // A draft token is a row of its own. The token before it must not clear its slot from another thread.
  const int size = engine->pool.block_size;
  for (int row = 1; row < num_rows; ++row) {
    Token &last = batch.tokens[row_starts[row] - 1], &next = batch.tokens[row_starts[row]];
    if (next.position == last.position + 1 && next.table[last.position / size] == last.table[last.position / size])
      last.ends_row = false;
  }
  order_tokens(batch, row_starts);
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
      engine->threads.claim_cores();
      engine->path.execute(*engine, op, num_rows);
      if (op.kind == Kind::keep) num_rows = int(engine->batch.outputs.size());
    }
    engine->threads.release_cores();
  }
  if (const int error = engine->read_error.exchange(0))
    throw std::system_error(error, std::generic_category(), "the KV under kv.disk_path cannot be read");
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
    {"share_cores", guarded<share_cores>, METH_VARARGS, "This process's use of a host's table of leases."},
    {"core_time", guarded<core_time>, METH_VARARGS, "Seconds, counted by the part of the shared cores in use."},
    {"core_part", guarded<core_part>, METH_VARARGS, "The part of the shared cores that an op would get now."},
    {"hold_cores", guarded<hold_cores>, METH_VARARGS, "Keep that part for so many seconds."},
    {"create", guarded<create>, METH_VARARGS, "A new engine, with its own threads, and perhaps on shared cores."},
    {"add_rope", guarded<add_rope>, METH_VARARGS, "Give an engine a rotary embedding, and return its index for ops."},
    {"attach", guarded<attach>, METH_VARARGS, "Give an engine its KV pool."},
    {"attach_overflow", guarded<attach_overflow>, METH_VARARGS, "Give that pool its overflow."},
    {"prepare", guarded<prepare>, METH_VARARGS, "Set the batch that ops work on."},
    {"run", guarded<run>, METH_VARARGS, "Execute packed ops."},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kvbaton

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&kvbaton::module); }
