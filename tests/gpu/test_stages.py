"""A pipeline's stages on the GPU path, with transformers as the oracle."""

from kvbaton.engine.step import Layers
from tests.engine.harness import logits, oracle
from tests.engine.runtime.test_stages import BLOCKS, TOKENS, run_stage

from .harness import assert_close, load


def test_a_stage_keeps_the_earlier_layers_of_a_block_that_it_has_half_done(gpu, attention, llama):
    dtype = "float16" if gpu else "bfloat16"
    runner = load(llama, attention=attention, dtype=dtype, max_batch=1, kv={"memory": "4MiB"})
    run_stage(runner, Layers(0, 1, 2), num_tokens=9, chunk=9)
    run_stage(runner, Layers(1, 2, 2), num_tokens=9, chunk=4)  # its last chunk is one token, as in a graph
    assert_close(logits(runner, TOKENS[:11], BLOCKS, start=9), oracle(llama, TOKENS[:11])[9:], dtype)
