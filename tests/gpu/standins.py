"""A GPU made of the CPU: Triton's interpreter, and strict stand-ins for torch's CUDA calls and both flash-attns.

A graph records the operations of its capture and replays them on the same tensors, so a value that Python fixed during
the capture stays fixed, as on a GPU. Everything runs at once, so no race can show.
"""

import contextlib
import inspect
import sys
import threading
import weakref
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.experimental.gluon  # a first launch imports it, which fails once the language is patched
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from kvbaton.engine.backends.cuda import delta_net, device, grouped, kernels, paged, quantized, sketches
from kvbaton.engine.sampling import kernels as sampling

GIB = 1 << 30
aten = torch.ops.aten
_WAITS_FOR_DEVICE = {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default}


def jitted(*modules):
    return [(m, name, f) for m in modules for name, f in vars(m).items() if isinstance(f, triton.JITFunction)]


def _convert_float(convert, data, source, target, rounding):
    """When the interpreter rounds up to a power of two, it loses the carry."""
    if (source, target) == (tl.float32, tl.float8e4nv):
        return torch.tensor(data).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return convert(data, source, target, rounding)


def _create_dot(create, builder, *operands):
    """The interpreter would multiply the bits of bfloat16 as integers."""
    left, right = (
        interpreter.TensorHandle((each.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if each.dtype == tl.bfloat16
        else each
        for each in operands[:2]
    )
    return create(builder, left, right, *operands[2:])


class Graph(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.work = machine, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in _WAITS_FOR_DEVICE, f"{operation} cannot be captured"
        results = operation(*args, **kwargs or {})

        def again():
            for old, new in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs or {})), strict=True):
                old.copy_(new)

        if not operation.is_view:
            self.work.append(again)
        return results

    def replay(self):
        self.machine.num_replays += 1
        self.machine.note("graph")
        with _disable_current_modes():
            for work in self.work:
                work()


class Watch(TorchDispatchMode):
    """Logs what the host asks of the device: each launch by its name, and "read" for whatever would make it wait."""

    def __init__(self, machine):
        super().__init__()
        self.machine, self.log, self.uploaded_bytes = machine, [], 0
        self._patches = contextlib.ExitStack()

    @property
    def launches(self):
        return [name for name in self.log if name != "read"]

    def __enter__(self):
        def pin(tensor):
            self.uploaded_bytes += tensor.nbytes
            with _disable_current_modes():
                return tensor.clone()

        def noting_a_read(method):
            def read(*args, **kwargs):
                if _get_current_dispatch_mode() is self:  # and so not within the interpreter
                    self.log.append("read")
                return method(*args, **kwargs)

            return read

        patch = self._patches.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(self.machine, "note", self.log.append)
        patch.setattr(torch.Tensor, "pin_memory", pin)
        for name in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, name, noting_a_read(getattr(torch.Tensor, name)))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if operation in (aten._local_scalar_dense.default, aten.nonzero.default):
            self.log.append("read")
        elif not (operation.is_view or "empty" in name):
            self.log.append(name)
        return operation(*args, **kwargs or {})


class Machine:
    """Stands in for `torch.cuda` as device.py sees it."""

    def __init__(self, monkeypatch):
        self.capability, self.num_multiprocessors = (9, 0), 2
        self.total, self.reserved, self.step_bytes, self.others = 8 * GIB, GIB, GIB // 2, 0
        self.graphs, self.graph_bytes, self.graph_driver_bytes = weakref.WeakSet(), 0, 0  # what each one takes
        self.num_replays, self.events, self.waited, self.flash_calls = 0, [], [], []
        self._monkeypatch, self._thread, self._lock, self._loaded = (
            monkeypatch,
            threading.local(),
            threading.Lock(),
            set(),
        )
        monkeypatch.setattr(device, "DEVICE", "cpu")
        monkeypatch.setattr(device, "cuda", self)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._outside_capture() or tensor.clone())
        monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: None))

    @contextlib.contextmanager
    def interpreting(self):
        """TRITON_INTERPRET would have to be set before any test imports Triton, and would then rule out compiling."""
        machine, patch_language, scopes = self, interpreter._patch_lang, {}

        def patch_once(function):  # Triton does this for every call within a kernel, slowly, and never undoes it
            if function.__module__ not in scopes:
                scopes[function.__module__] = patch_language(function)
            return SimpleNamespace(restore=lambda: None)

        class Kernel(interpreter.InterpretedFunction):
            def run(self, *args, **kwargs):
                def run():
                    # The interpreter's state is global, and a GPU does not warn of an overflow.
                    with machine._lock, np.errstate(all="ignore"):
                        interpreter.InterpretedFunction.run(self, *args, **kwargs)

                machine.launch(self.fn, run)

        with self._monkeypatch.context() as patch:
            patch.setattr(interpreter, "_patch_lang", patch_once)
            patch.setattr(interpreter, "_convert_float", partial(_convert_float, interpreter._convert_float))
            create_dot = interpreter.InterpreterBuilder.create_dot
            patch.setattr(interpreter.InterpreterBuilder, "create_dot", lambda *args: _create_dot(create_dot, *args))
            for module, name, function in jitted(
                delta_net, grouped, kernels, paged, quantized, sketches, sampling, tl, tl.standard
            ):
                patch.setattr(module, name, Kernel(function.fn))
            try:
                yield
            finally:
                for scope in reversed(scopes.values()):
                    scope.restore()

    def launch(self, kernel, run):
        """Run a kernel that is not torch's, or record it."""
        if graph := getattr(self._thread, "graph", None):
            assert kernel in self._loaded, f"{kernel} first runs during a capture"
            graph.work.append(run)
        else:
            self._loaded.add(kernel)
            self.note(getattr(kernel, "__name__", kernel))
            with _disable_current_modes():
                run()

    def note(self, name):
        """For a `Watch`."""

    def _outside_capture(self):
        assert getattr(self._thread, "graph", None) is None, "this cannot be captured"

    # torch.cuda

    def get_device_capability(self):
        return self.capability

    def current_device(self):
        return 0

    def set_device(self, index):
        assert index == 0

    def get_device_name(self):
        return "stand-in"

    def get_device_properties(self, device):
        return SimpleNamespace(multi_processor_count=self.num_multiprocessors)

    def Stream(self):
        return SimpleNamespace(wait_stream=lambda stream: None, record_event=self._record_event)

    current_stream = Stream

    def _record_event(self):
        number = len(self.events)
        self.events.append(SimpleNamespace(synchronize=lambda: self._wait(number)))
        return self.events[-1]

    def _wait(self, what):
        self.waited.append(what)
        self.note("read")

    def stream(self, stream):
        return contextlib.nullcontext()

    def graph_pool_handle(self):
        return (0, 1)

    def CUDAGraph(self):
        graph = Graph(self)
        self.graphs.add(graph)
        return graph

    @contextlib.contextmanager
    def graph(self, graph, **options):
        inspect.signature(torch.cuda.graph).bind(graph, **options)
        assert options["capture_error_mode"] == "thread_local", "a worker has other threads"
        self._thread.graph = graph
        with graph:
            yield
        self._thread.graph = None

    def synchronize(self):
        self._outside_capture()
        self._wait("device")

    empty_cache = reset_peak_memory_stats = _outside_capture

    def memory_reserved(self):
        return self.reserved + len(self.graphs) * self.graph_bytes

    def max_memory_reserved(self):
        return self.memory_reserved() + self.step_bytes

    def mem_get_info(self):
        return self.total - self.memory_reserved() - len(
            self.graphs
        ) * self.graph_driver_bytes - self.others, self.total

    # flash-attn

    def install(self, name, folder):
        """Make "flash-attn" or "flash-attn-4" importable. Each has a folder for the other's module, as the real do."""
        (folder / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (folder / f"{name.replace('-', '_')}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        self._monkeypatch.syspath_prepend(folder)
        top, cute = ModuleType("flash_attn"), ModuleType("flash_attn.cute")
        if name == "flash-attn":
            top.flash_attn_varlen_func, top.flash_attn_with_kvcache = self._varlen_2, self._with_kvcache_2
        else:
            cute.flash_attn_varlen_func = self._varlen_4
        for module in (top, cute):
            self._monkeypatch.setitem(sys.modules, module.__name__, module)

    def _varlen_2(self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, block_table, **scoring):
        assert k.shape[1] % 256 == 0 and type(max_seqlen_q) is type(max_seqlen_k) is int
        _check_indices(cu_seqlens_k, len(block_table) + 1)
        lengths = cu_seqlens_k.diff()

        def check():
            assert cu_seqlens_q.diff().max() <= max_seqlen_q and lengths.max() <= max_seqlen_k

        return self._flash("varlen 2", q, k, v, cu_seqlens_q, lengths, block_table, check, **scoring)

    def _with_kvcache_2(self, q, k_cache, v_cache, *, cache_seqlens, block_table, **scoring):
        assert k_cache.shape[1] % 256 == 0 and q.dim() == 4
        starts = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
        arguments = (k_cache, v_cache, starts, cache_seqlens, block_table)
        return self._flash("kvcache 2", q.flatten(0, 1), *arguments, **scoring).view(q.shape)

    def _varlen_4(self, q, k, v, *, cu_seqlens_q, seqused_k, page_table, window_size, **scoring):
        for tensor in (q, k, v):  # or else it silently copies the tensor, which here is the whole pool
            assert tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in tensor.stride()[:-1])

        def check():
            last_pages = page_table.gather(1, (seqused_k[:, None].long() - 1) // k.shape[1])[cu_seqlens_q.diff() > 0]
            assert v[last_pages].isfinite().all(), "the unused rows of a last page must be finite"

        window_size = (-1 if window_size[0] is None else window_size[0], 0)
        arguments = (q, k, v, cu_seqlens_q, seqused_k, page_table, check)
        return self._flash("varlen 4", *arguments, window_size=window_size, **scoring), None

    def _flash(self, name, q, k, v, starts, lengths, tables, check=lambda: None, *, softmax_scale, causal, window_size):
        """As in the real kernels, a row may have no queries, and a query of no row gets whatever was in memory."""
        window = None if window_size[0] < 0 else window_size[0] + 1
        assert causal and q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
        assert (
            q.dim() == 3 and k.dim() == 4 and k.shape == v.shape and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        )
        assert q.shape[2] == k.shape[3] <= 256 and q.shape[2] % 8 == 0 and q.shape[1] % k.shape[2] == 0
        assert len(tables) > 0 and tables.dim() == 2 and tables.dtype == torch.int32 and tables.stride(-1) == 1
        _check_indices(starts, len(tables) + 1)
        _check_indices(lengths, len(tables))
        out = torch.empty_like(q)

        def run():
            self.flash_calls.append(name)
            check()
            assert 0 <= starts[0] <= starts[-1] <= len(q) and 0 <= tables.min() <= tables.max() < len(k)
            owned = slice(starts[0], starts[-1])
            out.fill_(torch.nan)[owned] = dense_attention(
                q[owned], k, v, starts, lengths, tables, window, softmax_scale
            )

        self.launch(name, run)
        return out


def _check_indices(tensor, count):
    assert tensor.dtype == torch.int32 and tensor.shape == (count,) and tensor.is_contiguous()


def dense_attention(queries, keys, values, starts, lengths, tables, window, scale=None):
    """The definition, in float32. A row's queries are the last of its `length` positions."""
    block_size, group, found = keys.shape[1], queries.shape[1] // keys.shape[2], []
    for query, length, table in zip(queries.split(starts.diff().tolist()), lengths.tolist(), tables, strict=True):
        seen = torch.arange(max(0, length - len(query) + 1 - (window or length)), length, device=queries.device)
        where = table[seen // block_size].long(), seen % block_size
        key, value = (cache[where].float().repeat_interleave(group, dim=1) for cache in (keys, values))
        distance = seen[len(seen) - len(query) :, None] - seen
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) * (scale or query.shape[2] ** -0.5)
        scores.masked_fill_((distance < 0) | (distance >= (window or length)), -torch.inf)
        found.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), value))
    return torch.cat(found)
