"""Prometheus metrics, read from the status at each scrape, so that they cost a request nothing and agree with it."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..cluster.service import Histogram, LatencyHistograms

_STATES = ("starting", "serving", "degraded", "down", "draining")
_HISTOGRAMS = {
    "first_token": ("time_to_first_token", "From arrival to first token."),
    "gap": ("token_gap", "From one token of an answer to the next."),
    "queue": ("queue", "From arrival until a worker begins the prompt."),
    "prefill": ("prefill", "From then to the first token."),
    "handoff": ("handoff", "From then until the decode worker has the KV and room for it."),
    "whole": ("request", "From arrival to the end."),
}


class ClusterCollector(Collector):
    """The metrics of one scrape."""

    def __init__(self, ready: bool, status: dict[str, Any], latencies: LatencyHistograms) -> None:
        self._ready = ready
        self._status = status
        self._latencies = latencies

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield GaugeMetricFamily("kvbaton_ready", "1 if requests can be served.", self._ready)
        yield GaugeMetricFamily("kvbaton_queued_requests", "Requests that wait to begin or to go on.", status["queued"])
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
        for field, (name, meaning) in _HISTOGRAMS.items():
            yield _histogram(f"kvbaton_{name}_seconds", meaning, getattr(self._latencies, field))
        yield from _service_metrics(status)
        yield from _worker_metrics(status["workers"])


def _service_metrics(status: dict[str, Any]) -> Iterator[Metric]:
    states = {state: state == status["state"] for state in _STATES}
    yield _labelled(GaugeMetricFamily, "state", "1 for the cluster's state.", "state", states)
    limits_s = {name.removesuffix("_ms"): ms / 1000 for name, ms in status["slo"].items()}
    yield _labelled(GaugeMetricFamily, "slo_seconds", "The limits in `slo`.", "limit", limits_s)
    verdicts = {verdict: status["goodput"][verdict] for verdict in ("good", "late")}
    yield _labelled(CounterMetricFamily, "slo_requests", "Requests, by whether they kept `slo`.", "verdict", verdicts)
    yield _labelled(CounterMetricFamily, "refused_requests", "Calls that were refused.", "reason", status["refused"])
    yield _labelled(
        CounterMetricFamily, "failed_requests", "Accepted requests that failed.", "reason", status["failed"]
    )

    waiting = status["waiting_streams"]
    yield GaugeMetricFamily("kvbaton_waiting_streams", "Streams that have begun, and stand still.", waiting["count"])
    yield GaugeMetricFamily("kvbaton_longest_stream_wait_seconds", "Of those.", waiting["longest_s"])
    yield CounterMetricFamily("kvbaton_stream_wait_seconds", "That streams have spent so.", waiting["total_s"])


def _labelled(
    family: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, label: str, values: dict[str, Any]
) -> Metric:
    metric = family(f"kvbaton_{name}", meaning, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric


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
    healthy = GaugeMetricFamily("kvbaton_worker_healthy", "0 if a worker is silent or stuck.", labels=["worker"])
    overflow = GaugeMetricFamily(
        "kvbaton_worker_overflow_blocks", "KV blocks of a worker's overflow.", labels=["worker", "state"]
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
        healthy.add_metric([worker_id], worker["health"] == "ok")
        for state, count in worker["overflow"]["blocks"].items() if worker["overflow"] else ():
            overflow.add_metric([worker_id, state], count)
        for tier, counts in worker["tiers"].items():
            held.add_metric([worker_id, tier], counts["held"])
            for outcome in ("saved", "loaded", "missed"):
                moves.add_metric([worker_id, tier, outcome], counts[outcome])
    return [info, requests, capacity, blocks, preemptions, held, moves, healthy, overflow]
