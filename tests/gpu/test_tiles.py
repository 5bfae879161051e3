"""Tiles are chosen by their speed on the card, remembered, and never change a bit."""

import json
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from kvbaton.engine.backends.base import Weight
from kvbaton.engine.backends.batch import Batch
from kvbaton.engine.backends.cuda import device, grouped, paged, tiles
from kvbaton.engine.backends.cuda.inputs import stage
from kvbaton.engine.backends.cuda.speedups import Speedups
from kvbaton.engine.backends.cuda.tiles import Tile, Tuner
from kvbaton.engine.model.formats import Format
from kvbaton.engine.model.spec import AttentionSpec, RopeSpec
from kvbaton.engine.runtime import tuning
from kvbaton.engine.step import Row
from tests.checkpoints import tiny_checkpoint
from tests.coded import ARRANGEMENTS, random_coded
from tests.engine.harness import logits, prompt

from .harness import load
from .test_invariance import even_products  # noqa: F401
from .test_kernels import randn

DEFAULT, SLOWER, FASTER, OTHER_BITS, TOO_LARGE = TILES = [Tile(size, 4, 3) for size in (1, 2, 3, 4, 5)]
TIMES_MS = {DEFAULT: 1.0, SLOWER: 2.0, FASTER: 0.5, OTHER_BITS: 0.1}


class Kernel:
    def __init__(self, monkeypatch, path):
        self.path, self.launched, self.timed, self.wrong = path, [], [], {OTHER_BITS}
        monkeypatch.setattr(device, "time_ms", self.time_ms)

    def launch(self, tile):
        self.launched.append(tile)
        if tile == TOO_LARGE:
            raise RuntimeError("out of resource: shared memory")
        return torch.tensor([1.0, torch.nan, -0.0 if tile in self.wrong else 0.0])

    def time_ms(self, launch):
        launch()
        self.timed.append(self.launched[-1])
        return TIMES_MS[self.launched[-1]]

    def start(self, card="H100", shape="a shape", limit_s=60):
        """Returns the tile that serves."""
        tuner, self.timed = Tuner(), []
        tuner.tune(lambda: tuner.launch(shape, TILES, self.launch), Speedups(self.path, card), limit_s, num_threads=1)
        tuner.launch(shape, TILES, self.launch)
        return self.launched[-1]


@pytest.fixture
def kernel(machine, monkeypatch, tmp_path):
    return Kernel(monkeypatch, tmp_path / "kvbaton" / "tiles.json")


def test_the_fastest_tile_with_the_same_bits_is_taken_and_remembered_by_card_and_shape(kernel):
    assert kernel.start() == FASTER and set(kernel.timed) == {DEFAULT, SLOWER, FASTER}
    assert kernel.start(card="A100") == FASTER and kernel.timed
    assert kernel.start(shape="another") == FASTER and kernel.timed
    kernel.launched.clear()
    assert kernel.start() == FASTER and not kernel.timed and set(kernel.launched) == {DEFAULT, FASTER}


def test_a_remembered_tile_must_still_give_the_same_bits(kernel):
    kernel.start()
    kernel.wrong.add(FASTER)
    assert kernel.start() == DEFAULT


def test_what_there_is_no_time_for_is_left_to_the_next_start(kernel, monkeypatch):
    assert kernel.start(limit_s=0) == DEFAULT and set(kernel.launched) == {DEFAULT} and not kernel.path.exists()
    monkeypatch.setattr(tiles, "time", SimpleNamespace(monotonic=count().__next__))  # each tile takes a second
    assert kernel.start(limit_s=1.5) == DEFAULT and kernel.timed == [DEFAULT, SLOWER]
    assert kernel.start(limit_s=1.5) == FASTER and kernel.timed == [DEFAULT, FASTER]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(b"H100", b"\xff\xfe"),
        lambda text: b"[1, 2]",
        lambda text: text.replace(b"2.0", b'"fast"'),
        lambda text: text.replace(b'"version":1', b'"version":2'),
    ],
    ids=["empty", "cut short", "not text", "other JSON", "a wrong type", "another version"],
)
def test_a_damaged_cache_is_made_anew(kernel, damage):
    kernel.start()
    whole = kernel.path.read_bytes()
    kernel.path.write_bytes(damage(whole))
    assert kernel.start() == FASTER and kernel.timed
    assert json.loads(kernel.path.read_bytes()) == json.loads(whole)


@pytest.mark.parametrize("obstacle", ["a file for its folder", "a folder for the file"])
def test_a_cache_that_cannot_be_written_is_done_without(kernel, tmp_path, obstacle):
    if obstacle == "a file for its folder":
        kernel.path.parent.touch()
    else:
        kernel.path.mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    assert kernel.start() == FASTER and set(tmp_path.rglob("*")) == before


class EveryTile:
    """In a tuner's place."""

    def launch(self, shape, tiles, launch):
        self.tiles = tiles
        default, *others = map(launch, tiles)
        assert all(torch.equal(other, default) for other in others)
        return default


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [False, True])
def test_no_tile_on_offer_changes_a_bit(machine, invariant):
    tuner = EveryTile()
    machine.num_multiprocessors = 1
    matrix = Weight(random_coded(Format.INT4, ARRANGEMENTS["a short last group"], num_outputs=150)[0])
    for num_rows in (3, 20):
        grouped.linear(randn(num_rows, 170, dtype="float16").float(), matrix, None, invariant, tuner)
        assert len({tile.size for tile in tuner.tiles}) > 1
    rows = stage(Batch.of([Row(0, 70, (0,) * 70, (1, 0, 2))], 64)).groups[0].chunks
    queries, kv = randn(70, 4, 16, dtype="float16"), randn(3, 2, 64, 2, 16, dtype="float16")
    spec = AttentionSpec(4, 2, 16, RopeSpec(()), window=50)
    paged.attend(queries, kv[:, 0], kv[:, 1], rows, spec, invariant=invariant, tuner=tuner)
    assert len({tile[:2] for tile in tuner.tiles}) == (1 if invariant else 3)


@pytest.mark.slow
def test_a_start_chooses_tiles_and_keeps_its_bits_and_its_fingerprint(gpu, tuning_tiles, tmp_path, monkeypatch):
    model = tiny_checkpoint(tmp_path / "model", num_hidden_layers=1)
    settings, tokens = {"batch_invariant": True, "quantization": "int8", "max_batch": 1}, prompt(3)
    crowded = load(model, share=0.5, **settings)
    assert not crowded._decoder.backend.tuner.chosen, "beside a neighbour, nothing is timed"

    monkeypatch.setattr(tuning, "_LIMIT_S", 600)
    monkeypatch.setattr(device, "time_ms", lambda launch: 1 / launch.args[0].num_stages)
    tuned = load(model, **settings)
    chosen = tuned._decoder.backend.tuner.chosen
    assert {shape[0] for shape in chosen} == {"attend", "multiply"}
    assert tuned.info.fingerprint == crowded.info.fingerprint
    assert torch.equal(logits(tuned, tokens, (1,), chunk=2), logits(crowded, tokens, (1,), chunk=2))
    assert load(model, share=0.5, **settings)._decoder.backend.tuner.chosen == chosen


@pytest.mark.gpu
def test_tiles_are_timed_on_a_real_gpu(real_gpu, tuning_tiles, llama):
    load(llama, quantization="int8", chunk_tokens=256)
    assert max(Speedups(device.cache_folder() / "tiles.json", device.describe()).known.values()) > 0
