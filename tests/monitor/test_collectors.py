"""A real cluster under a real Prometheus, and with a receiver of OTLP."""

import json
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvbaton import Cluster
from tests.checkpoints import tiny_checkpoint
from tests.cluster.conftest import EXACT, at_rest, eventually, process_tree, tokens
from tests.hosts.programs import find_program

ROOT = Path(__file__).parents[2]
RULES = ROOT / "configs/monitoring/prometheus-alerts.yaml"
MANUAL = (ROOT / "docs/monitoring.md").read_text()
TRACE_ID, CALLER_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Receiver(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        assert self.path == "/v1/traces"
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


@pytest.fixture(scope="module")
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, receiver):
    settings = {
        "model": tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=16384),
        "device": "cpu",
        "local_prefill": "never",
        "kv": {"memory": "16MiB"},
        "tracing": {"otlp_endpoint": f"http://127.0.0.1:{receiver.server_port}"},
        "state_dir": tmp_path_factory.mktemp("state"),
    }
    with Cluster.start(**settings) as cluster:
        yield cluster


@pytest.fixture
def prometheus(cluster, tmp_path):
    """A client of one that has the manual's config."""
    config = yaml.safe_load(re.search(r"```yaml\n(rule_files.*?)```", MANUAL, re.DOTALL)[1])
    [job] = config["scrape_configs"]
    del job["authorization"]
    job["static_configs"] = [{"targets": [cluster.url.removeprefix("http://")]}]
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / RULES.name).write_text(RULES.read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        subprocess.Popen([find_program("prometheus"), *flags], cwd=tmp_path) as process,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as api,
    ):
        try:
            yield api
        finally:
            process.kill()


def values(api, query):
    """Those that are numbers, or none while Prometheus starts."""
    try:
        response = api.get("/query", params={"query": query})
    except httpx.TransportError:
        return []
    if response.status_code == 503:
        return []
    assert response.status_code == 200, response.text
    return [each["value"][1] for each in response.json()["data"]["result"] if each["value"][1] != "NaN"]


def all_queries(instance):
    dashboard = json.loads((RULES.parent / "grafana-dashboard.json").read_text())
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    watched = [re.sub(r" (==|>) [\d.]+$", "", rule["expr"]) for rule in group["rules"]]  # all is well, so none fires
    queries = panels + watched + re.findall(r"```promql\n(.*?)```", MANUAL, re.DOTALL)
    return [query.replace("$instance", instance).replace("$__rate_interval", "1m") for query in queries]


def test_promtool_passes_the_rules_and_the_metrics(cluster):
    promtool = find_program("promtool")
    subprocess.run([promtool, "check", "rules", RULES], check=True)
    metrics = httpx.get(f"{cluster.url}/metrics", trust_env=False).content
    subprocess.run([promtool, "check", "metrics"], input=metrics, check=True)


def test_every_query_has_data(cluster, prometheus):
    eventually(lambda: values(prometheus, "kvbaton_ready"))
    cluster.client.generate(tokens(1, 100), max_tokens=10, **EXACT)
    eventually(lambda: values(prometheus, "increase(kvbaton_request_seconds_count[1m]) > 0"))
    queries = all_queries(cluster.url.removeprefix("http://"))
    assert len(queries) > 30 and [query for query in queries if not values(prometheus, query)] == []
    [group] = prometheus.get("/rules").json()["data"]["groups"]
    assert {(rule["health"], rule["state"]) for rule in group["rules"]} == {("ok", "inactive")}


def test_a_replayed_request_is_one_trace_under_its_callers(cluster, receiver):
    [decoder] = [worker for worker in at_rest(cluster.client, 2)["workers"] if worker["role"] == "decode"]
    body = {"prompt": tokens(2, 100), "max_tokens": 3000, "stream": True} | EXACT
    headers = {"traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01", "x-request-id": "mine"}
    with httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, headers=headers, trust_env=False) as response:
        for number, _ in enumerate(response.iter_lines()):
            if number == 10:
                process_tree(decoder["pid"])[0].kill()

    def own_spans():
        return [span for span in receiver.spans if span.trace_id.hex() == TRACE_ID]

    [whole] = eventually(lambda: [span for span in own_spans() if span.name == "request"])
    phases = [span for span in own_spans() if span.name != "request"]
    assert whole.parent_span_id.hex() == CALLER_ID and {span.parent_span_id for span in phases} == {whole.span_id}
    assert {span.name for span in phases} == {"queue", "prefill", "handoff", "decode", "replay"}
    for span in phases:
        assert whole.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= whole.end_time_unix_nano

    record = httpx.get(f"{cluster.url}/requests/mine", trust_env=False).json()
    assert record["replays"] == 1 and 0 < record["replay_ms"] < record["total_ms"]
    [lost] = [event for event in cluster.client.status()["events"] if event["kind"] == "worker_lost"]
    assert (lost["worker"], lost["cost"]["replayed_requests"]) == (decoder["id"], 1)
    assert lost["cost"]["replayed_tokens"] > 100 and "connection closed" in lost["message"]
