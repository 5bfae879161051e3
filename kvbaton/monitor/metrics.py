"""Prometheus metrics, read from the status at each scrape, so that they cost a request nothing and agree with it."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..cluster.service import Histogram, LatencyHistograms


class ClusterCollector(Collector):
    """The metrics of one scrape."""

    def __init__(self, ready: bool, status: dict[str, Any], latencies: LatencyHistograms) -> None:
        self._ready = ready
        self._status = status
        self._latencies = latencies

    def collect(self) -> Iterator[Metric]:
        status = self._status
        latencies = self._latencies
        yield GaugeMetricFamily("kvbaton_ready", "1 if requests can be served.", self._ready)
        yield GaugeMetricFamily("kvbaton_queued_requests", "Requests waiting at the router.", status["queued"])
        yield GaugeMetricFamily("kvbaton_wanted_workers", "Workers that there should be.", status["wanted_workers"])
        load = GaugeMetricFamily("kvbaton_load_workers", "Workers that the traffic would keep busy.", labels=["role"])
        for role, num_workers in status["load"].items():
            load.add_metric([role], num_workers)
        yield load
        if replicas := status["replicas"]:
            running, covered = replicas["running_tokens"], replicas["covered_tokens"]
            yield GaugeMetricFamily("kvbaton_running_tokens", "Tokens of the requests that are running.", running)
            yield GaugeMetricFamily("kvbaton_covered_tokens", "Running tokens that have a replica.", covered)
        for name, count in status["totals"].items():
            meaning = f"{name.replace('_', ' ').capitalize()} since the router started."
            yield CounterMetricFamily(f"kvbaton_{name}", meaning, count)
        yield _histogram("kvbaton_time_to_first_token_seconds", "From arrival to first token.", latencies.first_token)
        yield _histogram("kvbaton_token_gap_seconds", "From one token of an answer to the next.", latencies.gap)
        yield from _worker_metrics(status["workers"])


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(bound_ms / 1000) for bound_ms in histogram.bounds_ms), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(name, meaning, buckets, histogram.sum_ms / 1000)


def _worker_metrics(workers: list[dict[str, Any]]) -> list[Metric]:
    """Only `info` has the role as a label: on the others, each change of ratio would break the series."""
    info_labels = ["role", "node", "backend"]
    info = GaugeMetricFamily("kvbaton_worker_info", "1 for each worker.", labels=["worker", *info_labels])
    requests = GaugeMetricFamily("kvbaton_worker_requests", "Requests on a worker.", labels=["worker", "state"])
    capacity = GaugeMetricFamily("kvbaton_worker_pool_blocks", "The size of a worker's KV pool.", labels=["worker"])
    blocks = GaugeMetricFamily("kvbaton_worker_blocks", "KV blocks that hold something.", labels=["worker", "state"])
    preemptions = CounterMetricFamily("kvbaton_worker_preemptions", "Requests put back in line.", labels=["worker"])
    held = GaugeMetricFamily("kvbaton_worker_tier_blocks", "KV blocks in a tier.", labels=["worker", "tier"])
    moves = CounterMetricFamily(
        "kvbaton_worker_tier_moves", "KV blocks sent to a tier or asked of it.", labels=["worker", "tier", "outcome"]
    )
    for worker in workers:
        worker_id = str(worker["id"])
        info.add_metric([worker_id, *(worker[key] for key in info_labels)], 1)
        capacity.add_metric([worker_id], worker["blocks"]["total"])
        preemptions.add_metric([worker_id], worker["preemptions"])
        for state in ("running", "waiting"):
            requests.add_metric([worker_id, state], worker[state])
        for state in ("used", "cached"):
            blocks.add_metric([worker_id, state], worker["blocks"][state])
        for tier, counts in worker["tiers"].items():
            held.add_metric([worker_id, tier], counts["held"])
            for outcome in ("saved", "loaded", "missed"):
                moves.add_metric([worker_id, tier, outcome], counts[outcome])
    return [info, requests, capacity, blocks, preemptions, held, moves]
