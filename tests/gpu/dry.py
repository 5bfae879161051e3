"""A worker with Llama-3-8B's shape on a GPU that computes nothing, for counting and timing what the host does.

It has that model's layers, heads and vocabulary. Its matrices are thin, since the host never looks into them.
"""

from functools import lru_cache
from types import SimpleNamespace

import torch

from kvbaton.cluster import messages
from kvbaton.cluster.worker.worker import Worker
from kvbaton.engine import defaults
from kvbaton.engine.backends.cuda import backend, graphs, kernels, paged, products
from kvbaton.engine.backends.cuda.attention import choose
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.decoder import Decoder
from kvbaton.engine.model.families.table import tensor_table
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.sampling import kernels as sampling
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.scheduling.cost import CostFit
from kvbaton.engine.scheduling.sequence import Priority
from kvbaton.engine.step import Row, RunnerInfo, StepPlan

from .standins import Graph, Machine, jitted

VOCAB_SIZE, MAX_POSITIONS, NUM_BLOCKS = 128_256, 1 << 17, 1 << 14
MAX_BATCH, CHUNK_TOKENS = defaults.MAX_BATCH["cuda"], defaults.CHUNK_TOKENS["cuda"]
TOP_P_AND_PENALTY = Sampling(temperature=0.8, top_p=0.9, frequency_penalty=0.5)
STEP_MS = 0.01  # so that only the number of tokens limits a step
_THIN = 2


class DryMachine(Machine):
    """Kernels, graphs, matrix products and the copy of the tables are only logged. Every pick is token 0."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.num_multiprocessors = 132
        for _, name, kernel in jitted(kernels, paged, sampling):
            monkeypatch.setitem(vars(kernel), "run", lambda *args, name=name, **options: self.note(name))
        # Zeroing the picks is logged in the kernel's place.
        monkeypatch.setitem(vars(sampling._pick), "run", lambda *args, **options: args[3].zero_())
        monkeypatch.setattr(Graph, "replay", lambda graph: self.note("graph"))
        monkeypatch.setattr(Graph, "__enter__", lambda graph: None)
        monkeypatch.setattr(Graph, "__exit__", lambda graph, *error: None)
        monkeypatch.setattr(torch, "index_select", lambda *args, out: self.note("index_select"))
        uninitialized = lru_cache(maxsize=8)(torch.empty)

        def linear(x, matrix, bias):
            self.note("linear")
            return uninitialized(x.shape[0], matrix.shape[0])

        monkeypatch.setattr(products, "functional", SimpleNamespace(linear=linear))


class _Zeros:
    """Stands in for a checkpoint's files."""

    def read(self, tensor, dtype=None):
        return torch.zeros(tensor.shape)

    read_matrix = read


def dry_runner(monkeypatch, mixed_tokens):
    """The machine, and a runner with graphs for a full batch that decodes and for mixed steps of these sizes."""
    machine = DryMachine(monkeypatch)
    monkeypatch.setattr(graphs, "_NUM_ROWS", (MAX_BATCH,))
    monkeypatch.setattr(graphs, "_MIXED_TOKENS", mixed_tokens)
    layers = (LayerSpec(AttentionSpec(32, 8, _THIN, RopeSpec((1.0,))), MlpSpec(_THIN)),) * 32
    spec = ModelSpec(VOCAB_SIZE, MAX_POSITIONS, _THIN, layers, tensor_table(VOCAB_SIZE, _THIN, layers), 1e-5)
    layout = KvLayout(Shard.of(spec), "float32", defaults.BLOCK_SIZE)
    ops = backend.CudaBackend(layout, choose("triton", layout, layout.block_size)[0], None)
    decoder = Decoder(layout.shard, _Zeros(), ops)
    pool = torch.empty(1, layout.block_bytes, dtype=torch.uint8)  # nothing reads it
    ops.attach(pool, None)
    ops.capture(decoder.forward, MAX_BATCH, CHUNK_TOKENS, MAX_POSITIONS)
    info = RunnerInfo(ops.name, b"", NUM_BLOCKS, layout.block_size, MAX_BATCH, CHUNK_TOKENS, depth=2)
    return machine, ModelRunner(decoder, Sampler("", VOCAB_SIZE, frozenset(), MAX_BATCH), pool, info, on_gpu=True)


def decoding_worker(runner, num_rows, context):
    """A worker with that many streams, which share most of their context, and with one step of theirs in flight."""
    shapes = [(1, 0, 1), (1, 0, 64), (8, 0, 1), (1, 500, 1), (1, 500, 16)]
    plans = [StepPlan((Row(0, start, (0,) * count, ()),) * rows) for rows, start, count in shapes]
    worker = Worker(0, runner.info, b"", CostFit((plan, STEP_MS) for plan in plans))
    for number in range(num_rows):
        add_request(worker, number, (1,) * (context + number % runner.info.block_size))
    while True:
        plan = worker.plan()
        runner.launch(plan)
        if len(plan.rows) == num_rows and all(row.sample and row.sample.continues for row in plan.rows):
            return worker
        worker.absorb(runner.collect(), STEP_MS)


def add_request(worker, number, prompt):
    request = Request(prompt, max_tokens=1000, sampling=TOP_P_AND_PENALTY)
    worker.handle(messages.Prefill(number, request, Priority(background=False), hands_off=False))
