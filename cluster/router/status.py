"""The body of `GET /status`."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import combinations
from typing import Any, Literal

from ...engine.config import COLOCATED, POOL_NAMES
from ...engine.model.adapters.adapter import Adapter
from ...transfer.fetch.link import link_between
from ...transfer.fetch.tier_index import TierStats
from .events import EventLog
from .latencies import Latencies
from .router import Router
from .worker_state import Role, WorkerState

Stage = Literal["starting", "started", "draining"]


def describe(router: Router, latencies: Latencies, events: EventLog, stage: Stage, now_ms: float) -> dict[str, Any]:
    config = router.config
    balancer = router.balancer
    load = router.meter.load
    workers = sorted(router.workers.values(), key=lambda worker: worker.id)
    return {
        "state": _state(router) if stage == "started" else stage,
        "model": config.served_names[0],
        "adapters": _describe_adapters(router.adapters.served, workers),
        "ratio": ratio_asked(router),
        "ratio_in_force": _ratio_in_force(workers),
        "wanted_workers": balancer.num_workers,
        "worker_range": {"min": config.written_workers, "max": config.most_workers},
        "load": {"prefill": round(load.prefill, 2), "decode": round(load.decode, 2)},
        "last_change": balancer.last_change,
        "slo": config.slo.model_dump(),
        "max_model_len": router.max_model_len if workers else None,
        "queued": router.num_queued + latencies.num_waiting_at_workers,
        "workers": [_describe_worker(worker) for worker in workers],
        "links": _describe_links(workers),
        "replicas": _describe_replicas(router),
        **latencies.describe(now_ms),
        "events": events.recent(),
        "totals": asdict(router.totals),
    }


def _state(router: Router) -> str:
    workers = router.workers.values()
    num_well = sum(worker.health.condition == "ok" for worker in workers)
    if not num_well:
        return "down"
    return "serving" if num_well >= max(len(workers), router.balancer.num_workers) else "degraded"


def _describe_adapters(adapters: Mapping[str, Adapter], workers: list[WorkerState]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "source": adapter.source,
            "digest": adapter.digest,
            "workers": [worker.id for worker in workers if adapter.digest in worker.adapters],
        }
        for name, adapter in adapters.items()
    ]


def _describe_replicas(router: Router) -> dict[str, int] | None:
    if not router.config.kv.replicate:
        return None
    coverage = router.replica_coverage
    return {"running_tokens": coverage.num_tokens, "covered_tokens": coverage.num_covered}


def ratio_asked(router: Router) -> str:
    config = router.config
    if config.has_pools:
        return ":".join(str(router.balancer.wanted[name]) for name in POOL_NAMES)
    return COLOCATED if config.most_workers == 1 else config.ratio or "1:1"


def _ratio_in_force(workers: list[WorkerState]) -> str:
    """The roles of the workers that are staying. Under `ratio: auto`, this is what has been chosen."""
    roles = [worker.role for worker in workers if not worker.draining]
    num_prefill = roles.count(Role.PREFILL)
    return f"{num_prefill}:{len(roles) - num_prefill}" if num_prefill else COLOCATED


def _describe_worker(worker: WorkerState) -> dict[str, Any]:
    stats = worker.stats
    return {
        "id": worker.id,
        "role": worker.role.value,
        "health": worker.health.condition,
        "pool": worker.pool_name,
        "leaving": worker.draining,
        "node": worker.endpoint.rendezvous[0],
        "rank_nodes": [rank.rendezvous[0] for rank in worker.endpoint.ranks],
        "stages": worker.info.num_stages,
        "pid": worker.pid,
        "backend": worker.info.backend,
        "weights": worker.info.weights,
        "notices": list(worker.info.notices),
        "running": stats.num_running,
        "waiting": stats.num_waiting,
        "preemptions": stats.num_preemptions,
        "max_batch": worker.info.max_batch,
        "block_size": worker.info.block_size,
        "blocks": {"total": worker.info.num_blocks, "used": stats.num_used_blocks, "cached": stats.num_cached_blocks},
        "overflow": _describe_overflow(worker),
        "tiers": {tier.value: _describe_tier(tier_stats) for tier, tier_stats in stats.tiers.items()},
    }


def _describe_overflow(worker: WorkerState) -> dict[str, Any] | None:
    plan = worker.info.overflow
    if plan is None:
        return None
    return {
        "tier": plan.tier,
        "from_token": plan.first_index * worker.info.block_size,
        "blocks": {"total": plan.num_blocks, "used": worker.stats.num_overflow_blocks},
    }


def _describe_tier(stats: TierStats) -> dict[str, int]:
    return {"held": stats.num_held, "saved": stats.num_saved, "loaded": stats.num_loaded, "missed": stats.num_missed}


def _describe_links(workers: list[WorkerState]) -> list[dict[str, Any]]:
    """The link of each pair that handoffs can pass between."""
    return [
        {"workers": [first.id, second.id], "link": link_between(first.endpoint, second.endpoint).value}
        for first, second in combinations(workers, 2)
        if {first.role, second.role} == {Role.PREFILL, Role.DECODE}
    ]
