"""The real app with jobs, under a real uvicorn on loopback, over a cluster that follows a script."""

import asyncio
import json
import socket
import threading
from functools import cached_property

import httpx
import openai
from openai.types import Batch

from kvbaton import Client
from kvbaton.cluster.head.records import MemoryRecords
from kvbaton.jobs import add_jobs, forward_jobs
from kvbaton.server.app import create_app
from kvbaton.server.http_server import create_server
from tests.server.harness import ScriptedService, ScriptedStream, until

MAX_BATCH = 4
WINDOW = 2 * MAX_BATCH
COMPLETIONS = "/v1/completions"


class HeldStream(ScriptedStream):
    async def __aiter__(self):
        while self.service.allowance <= 0:
            await asyncio.sleep(0.002)
        self.service.allowance -= 1
        async for updates in super().__aiter__():
            yield updates


class HeldService(ScriptedService):
    """One worker, which lets `allowance` more requests through and holds the rest."""

    stream_type = HeldStream
    batch_capacity = MAX_BATCH
    allowance = float("inf")

    @property
    def in_flight(self):
        return [stream for stream in list(self.streams) if not stream.closed]


class Head:
    def __init__(self, checkpoint, tokenizer, port=0, allowance=float("inf"), owner_url=None, **settings):
        self.tokenizer, self.service = tokenizer, HeldService(checkpoint)
        self.service.reset(**settings)
        self.service.allowance = allowance
        app = create_app(self.service, MemoryRecords(), checkpoint, tokenizer, created=0)
        if owner_url is None:
            add_jobs(app, checkpoint)
        else:
            forward_jobs(app, checkpoint, owner_url)
        listener = socket.create_server(("127.0.0.1", port))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = create_server(app, log_config=None, lifespan="on")
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        until(lambda: self._server.started)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30, verify=False)
        self.client = Client(self.url, retry_s=0.5)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused")

    def stop(self):
        if "openai" in vars(self):
            self.openai.close()
        self.client.close()
        self.http.close()
        self._server.should_exit = True
        self._thread.join()

    def prompts(self):
        """Those that reached the cluster, in order."""
        return [self.tokenizer.decode(list(stream.request.prompt)) for stream in list(self.service.streams)]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def strictly(openai_type, given):
    """What the `openai` package read leniently, once its own type has passed it with no conversion or unknown field."""
    checked = openai_type.model_validate(given.to_dict(), strict=True)
    assert not checked.model_extra
    return checked


def batch_line(custom_id, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def numbered_lines(count, **settings):
    settings = {"max_tokens": 1} | settings
    return [batch_line(f"r{index}", prompt=f"item {index}", **settings) for index in range(count)]


def upload(client, lines, name="in.jsonl", **options):
    content = lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines).encode()
    return client.files.create(file=(name, content), purpose="batch", **options)


def create_batch(client, lines, endpoint=COMPLETIONS, **options):
    file_id = upload(client, lines).id
    batch = client.batches.create(input_file_id=file_id, endpoint=endpoint, completion_window="24h", **options)
    return strictly(Batch, batch)


def completed(client, batch, timeout_s=30):
    until(lambda: client.batches.retrieve(batch.id).status == "completed", timeout_s)
    return strictly(Batch, client.batches.retrieve(batch.id))


def download(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).text.splitlines()]
