"""One seed gives one cluster, its traffic and its faults.

Replay a failure with `python -m tests.simulation.scenario SEED`, or run a range with `FIRST LAST`.
"""

import random
import sys

from msgspec.structs import replace

from kvbaton.engine.kv.overflow import can_overflow
from kvbaton.engine.request import Finish, Request, Sampling
from kvbaton.engine.step import RunnerInfo
from kvbaton.transfer.fetch.tier import Tier

from .fakes import VOCAB_SIZE, reference
from .world import World

RATIOS = ["1:1", "1:2", "2:1", "1:3", "3:1", "colocated"]
FIRST_SEED_WITH_PRIORITIES = 200
FIRST_SEED_WITH_PIPELINES = 250
FIRST_SEED_WITH_NEIGHBOURS = 400
FIRST_SEED_WITH_GROUPS = 1000
FIRST_SEED_WITH_STATES = 2000
FIRST_SEED_WITH_ADAPTERS = 3000
FIRST_SEED_WITH_GPUS = 4000
FIRST_SEED_WITH_POOLS = 5000
FIRST_SEED_WITH_REPLICAS = 10_000
FIRST_SEED_WITH_LONG_CONTEXTS = 13_000


def run(seed):
    rng = random.Random(seed)
    replicate = seed >= FIRST_SEED_WITH_REPLICAS
    has_long_contexts = seed >= FIRST_SEED_WITH_LONG_CONTEXTS
    if replicate:  # these go with every kind of cluster and of model that an earlier seed can have
        seed = rng.randrange(FIRST_SEED_WITH_POOLS + 2000)
    info = {
        "num_blocks": rng.choice([6, 8, 12, 24, 64]),
        "block_size": rng.choice([1, 2, 4, 4, 8]),
        "max_batch": rng.choice([1, 3, 32, 32]),
        "chunk_tokens": rng.choice([1, 3, 4, 5, 16, 64]),
    } | rng.choice([{"depth": 1}, {"depth": 2}, {"max_draft_tokens": 4}])
    if rng.random() < 0.3:
        info |= {"window": rng.choice([2, 3, 8, 13]), "sink_tokens": rng.choice([0, 0, 1, 4])}
    has_pipelines = seed >= FIRST_SEED_WITH_PIPELINES
    is_quiet = has_pipelines and seed % 2  # idle workers with room are what a pipeline needs
    if has_pipelines:
        info |= {"num_layers": rng.choice([2, 3, 8]), "num_residual_blocks": rng.choice([1, 1, 2])}
    if is_quiet:
        info |= {"num_blocks": rng.choice([160, 400]) // info["block_size"], "chunk_tokens": rng.choice([1, 3, 8])}
    if seed >= FIRST_SEED_WITH_NEIGHBOURS:
        info |= {"num_shared_cores": rng.choice([0, 0, 2, 5])}
    if FIRST_SEED_WITH_STATES <= seed < FIRST_SEED_WITH_ADAPTERS and "window" not in info:
        info |= {"num_state_blocks": rng.choice([1, 2, 5]), "turn_end_ids": frozenset(range(4)), "max_draft_tokens": 0}
        info["num_blocks"] += rng.choice([2, 2, 5, 20]) * info["num_state_blocks"]
    elif FIRST_SEED_WITH_GROUPS <= seed < FIRST_SEED_WITH_STATES and "window" not in info and rng.random() < 0.8:
        info |= {"num_groups": rng.choice([2, 2, 3, 5]), "group_window": rng.choice([2, 3, 8, 13])}
        info["num_blocks"] = max(info["num_blocks"], rng.choice([3, 6, 12]) * info["num_groups"])
    on_gpus = {}
    if seed >= FIRST_SEED_WITH_GPUS and (seed < FIRST_SEED_WITH_POOLS or rng.random() < 0.5):
        on_gpus = {"connect_ms": rng.choice([1, 100, 600]), "tensor_parallel": rng.choice([1, 2, 2])}
        info["num_shared_cores"] = 0
    settings = {"kv": {"replicate": replicate}}
    if has_long_contexts:
        settings = long_contexts(rng, info)
    world = World(
        seed,
        num_nodes=rng.choice([1, 2, 99]),
        max_delay_ms=rng.choice([1, 20, 150]),
        loss_rate=rng.choice([0, 0, 0.15]),
        info=info,
        tiers={tier: rng.choice([2, 20, 500]) for tier in Tier if rng.random() < 0.3},
        **workers(rng, is_quiet, has_stages=seed >= FIRST_SEED_WITH_POOLS),
        local_prefill=rng.choice(["auto", "auto", "never"] if is_quiet else ["auto", "never", "never"]),
        **settings,
        **on_gpus,
    )
    capacity = min(world.config.max_model_len or world.info.max_length or 80, 120)
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(capacity)] for _ in range(3)]
    priorities = [0, 0, -1, 0, 2] if seed >= FIRST_SEED_WITH_PRIORITIES else [0]
    fault_rate, num_faults = rng.choice([0, 0.1, 0.25]), 0
    for _ in range(rng.randint(5, 30)):
        if is_quiet and rng.random() < 0.6:
            world.run_until(lambda: all(call.last or call.aborted for call in world.calls))
        if seed >= FIRST_SEED_WITH_ADAPTERS and rng.random() < 0.25:
            world.serve_adapters(rng.sample(["1", "2", "3"], rng.randint(0, 3)))
        submit(world, rng, stems, capacity, priorities)
        world.run_for(rng.choice([0, 0, 10, 50, 200]) * rng.random())
        if rng.random() < 0.15:
            world.abort(rng.choice(world.calls[-4:]))
        if rng.random() < 0.15:
            world.apply(ratio=rng.choice(RATIOS[:-1] if world.config.has_pools else RATIOS))
        if rng.random() < 0.04 and not world.config.has_pools:
            world.apply(workers=rng.randint(1, 4))
        if rng.random() < fault_rate:
            inject_fault(world, rng)
            num_faults += 1
    world.loss_rate = 0
    world.drain()
    for call in world.calls:  # only a request that three workers died under may be taken for their killer
        assert call.aborted or call.last.finish is not Finish.ERROR or (num_faults >= 3 and "died" in call.last.error)
    if not num_faults:
        assert world.router.totals.lost_workers == 0
    return world


def long_contexts(rng, info):
    """Settings with an overflow, mostly. It may add sparse attention to `info`."""
    settings = {"kv": {"replicate": rng.random() < 0.3}}
    if "window" not in info and rng.random() < 0.5:
        info["sparse_tokens"] = rng.choice([1, 4, 6]) * info["block_size"]
    pool = RunnerInfo("", b"", **info)
    if can_overflow(pool) and rng.random() < 0.85:
        num_blocks = rng.randint(pool.max_length // pool.block_size + 1, 10 * pool.num_blocks)
        num_blocks = min(num_blocks, max(120, pool.max_length + 20) // pool.block_size)
        settings["max_model_len"] = num_blocks * pool.block_size
        settings["kv"]["host_memory"] = num_blocks - pool.num_full_blocks + rng.choice([0, 2, 1000])
    return settings


def workers(rng, is_quiet, has_stages):
    uniform = {"workers": rng.choice([2, 3, 4, 4] if is_quiet else [1, 2, 2, 3, 3, 4]), "ratio": rng.choice(RATIOS)}
    if not has_stages:
        return uniform
    if rng.random() < 0.3:
        return uniform | {"pipeline_parallel": rng.choice([2, 3, 4])}
    choices = {"workers": [1, 1, 2, 3], "tensor_parallel": [1, 2], "pipeline_parallel": [1, 1, 2, 4]}
    return {name: {key: rng.choice(values) for key, values in choices.items()} for name in ("prefill", "decode")}


def submit(world, rng, stems, capacity, priorities):
    length = rng.randint(1, capacity - 1)
    prompt = rng.choice(stems)[: rng.choice([0, length, rng.randint(0, length)])]
    prompt += [rng.randrange(VOCAB_SIZE) for _ in range(length - len(prompt))]
    sampling = Sampling(
        seed=rng.randrange(3),
        stop_ids=frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 1, 10]))),
        presence_penalty=rng.choice([0.0] * 9 + [1.0]),
    )
    max_tokens = min(rng.choice([1, 2, 5, 20, 100]), capacity - length)
    request = Request(
        tuple(prompt), max_tokens, sampling, background=rng.random() < 0.2, score_prompt=rng.random() < 0.1
    )
    request = replace(request, priority=priorities[length % len(priorities)])
    if world.adapters:
        request = replace(request, adapter=rng.choice([None, *world.adapters]))
    kind = rng.random()
    if kind < 0.1:  # several choices
        world.submit_all([replace(request, forks=True, sampling=replace(sampling, seed=seed)) for seed in range(3)])
    elif kind < 0.3 and world.calls:  # a next turn, or a beam's next step
        request = rng.choice(world.calls[-4:]).request
        *output, _ = reference(request, world.info)
        if request.forks:
            output = tuple(output[: rng.randint(1, 2)])
            world.submit_all([replace(request, output=output, max_tokens=len(output) + 1)] * 2)
        else:
            world.submit([*request.prompt, *output], 1, adapter=request.adapter)
    else:
        world.submit_all([request])


def inject_fault(world, rng):
    fault = rng.choice(["kill", "kill", "pause", "freeze", "hang", "cut up", "cut down", "router"])
    hosts = [host for host in world.living if host.id in world.router.workers and host.up]
    if fault == "router" or not hosts:
        world.restart_router()
        return
    host = rng.choice(hosts)
    if fault == "kill":
        host.kill()
    elif fault in ("pause", "freeze"):
        host.frozen = True
        if fault == "pause":
            world.at(world.now_ms + rng.uniform(0, 2500), host.thaw)
    elif fault == "hang":
        host.stuck = True
    else:
        (host.up if fault == "cut up" else host.down).cut = True


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[-1]) + 1):
        try:
            run(seed)
        except BaseException:
            print(f"seed {seed} failed")
            raise
    print("passed")
