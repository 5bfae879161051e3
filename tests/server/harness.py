"""The real app under a real uvicorn on loopback, with real tokenizers, over a cluster that follows a script."""

import asyncio
import dataclasses
import json
import random
import socket
import threading
import time

import httpx
import openai
from msgspec.structs import replace

from kvbaton.cluster.head.records import MemoryRecords
from kvbaton.cluster.service import ClusterInfo
from kvbaton.engine.config import Config
from kvbaton.engine.errors import ConfigError
from kvbaton.engine.request import Finish, Logprobs, Trace, Update
from kvbaton.engine.sampling.grammar import Grammars
from kvbaton.server.app import create_app
from kvbaton.server.http_server import create_server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USER = [{"role": "user", "content": "Hello"}]
FAIL, HANG = "fail", "hang"  # in a script: the request fails here, or goes no further


def until(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def logprobs_of(token_id, count):
    return Logprobs(-1 - token_id / 1000, tuple((40 + rank, -0.5 - rank) for rank in range(count)))


class ScriptedStream:
    def __init__(self, service, request):
        self.service, self.request, self.closed = service, request, False
        self._updates = (update async for updates in self for update in updates)

    def close(self):
        self.closed = True

    async def follow(self, take):
        async for update in self._updates:
            if not take(update):
                return

    async def __aiter__(self):
        """As the router does, this gives the trace with the first update alone."""
        trace = Trace(0, 1, "shm", 3, 1.0, 2.0, 3.0, cached_tokens=min(4, len(self.request.prompt) - 1))
        async for updates in self._batches():
            if updates and trace is not None:
                updates[0] = replace(updates[0], trace=trace)
                trace = None
            yield updates

    async def _batches(self):
        request, sampling, output, batch = self.request, self.request.sampling, self.request.output, []
        while not self.closed:
            token_id = self.service.choose(self, output)
            if token_id == HANG:
                yield batch
                await asyncio.Event().wait()
            if token_id == FAIL:
                yield [*batch, Update(None, finish=Finish.ERROR, error="the request kept killing workers")]
                return
            scored = request.prompt[1:] if request.score_prompt and not output else ()
            output += (token_id,)
            finish = Finish.LENGTH if len(output) == request.max_tokens else None
            finish = Finish.STOP if token_id in sampling.stop_ids else finish
            count = sampling.num_logprobs
            logprobs = None if count is None else logprobs_of(token_id, count)
            scores = tuple(replace(logprobs_of(i, request.num_prompt_logprobs), rank=i) for i in scored)
            batch.append(Update(token_id, logprobs, scores, finish))
            if finish or len(batch) == self.service.batch_size:
                await asyncio.sleep(self.service.gap_s)
                yield batch
                batch = []
            if finish:
                return


class ScriptedService:
    """Emits `script`, or else tokens drawn from the seed and the position, within the request's grammar."""

    stream_type = ScriptedStream
    batch_capacity = 0

    def __init__(self, checkpoint):
        self._checkpoint = checkpoint
        self._grammars = Grammars(checkpoint.tokenizer_json, checkpoint.spec.vocab_size, checkpoint.eos_ids)
        self.reset()

    def reset(self, **settings):
        self.config = Config.parse({"model": self._checkpoint.name, **settings})
        self.ready, self.max_model_len = True, 1024
        self.script, self.batch_size, self.gap_s = None, 3, 0
        self.adapters = {}
        self.streams, self.refusals = [], []
        self.max_opens, self.num_opens, self.num_cancelled_opens = float("inf"), 0, 0

    @property
    def info(self):
        return ClusterInfo(self.config, self.ready, self.max_model_len, self.batch_capacity, self.adapters)

    @property
    def last(self):
        return self.streams[-1].request

    def choose(self, stream, output):
        sampling = stream.request.sampling
        choices = range(3, self._checkpoint.spec.vocab_size)
        if sampling.grammar is not None:
            choices = self._grammars.allowed(id(stream), sampling.grammar, sampling.grammar_start + output).nonzero()[0]
        if self.script is None:
            return int(random.Random(f"{sampling.seed} {len(output)}").choice(choices))
        token_id = self.script[len(output)]
        return token_id if sampling.grammar is None or token_id in choices else FAIL

    async def open(self, requests):
        """After `max_opens` calls this hangs, as a call to a router in another process might."""
        self.num_opens += 1
        if self.num_opens > self.max_opens:
            try:
                await asyncio.Event().wait()
            finally:
                self.num_cancelled_opens += 1
        if self.refusals:
            raise self.refusals.pop()
        streams = [self.stream_type(self, request) for request in requests]
        self.streams += streams
        return streams

    async def status(self):
        return {"workers": [], "ratio": self.config.ratio}

    async def apply(self, changes):
        if fixed := changes.keys() - {"ratio", "workers", "slo"}:
            raise ConfigError(f"{min(fixed)!r} needs a restart")
        self.config = Config.parse(self.config.model_dump() | dict(changes))


class Served:
    def __init__(self, checkpoint, tokenizer, **changes):
        self.checkpoint, self.tokenizer = dataclasses.replace(checkpoint, **changes), tokenizer
        self.service = ScriptedService(self.checkpoint)
        self.records = MemoryRecords()
        self.app = create_app(self.service, self.records, self.checkpoint, tokenizer, created=0)
        self.model, self.port = self.checkpoint.name, 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self._server = create_server(self.app, log_config=None, lifespan="off")

        async def serve():
            self._loop = asyncio.get_running_loop()
            await self._server.serve([listener])

        def run():
            with asyncio.Runner(loop_factory=self._server.config.get_loop_factory()) as runner:
                runner.run(serve())

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        until(lambda: self._server.started)

    def crash(self):
        """Stop listening and cut every connection, as a front end's death does."""

        def cut():
            self._server.servers[0].close()
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()
            self._server.should_exit = True

        self._loop.call_soon_threadsafe(cut)
        self._thread.join()

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def say(self, text):
        self.service.script = [*self.ids(text), min(self.checkpoint.eos_ids)]

    def prompt_text(self):
        return self.tokenizer.decode(list(self.service.last.prompt))

    def post(self, **body):
        return self.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)

    def chunks(self, **body):
        *events, done, _ = self.post(**body, stream=True).text.split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events if event != ":"]

    def both_ways(self, **body):
        """The unstreamed choice, once it has been shown to be what the `openai` package joins from the stream."""
        body = {"model": self.model, "seed": 1, **body}
        response = self.post(**body)
        assert response.status_code == 200, response.text
        [whole] = response.json()["choices"]
        if "prompt" in body:
            pieces = [chunk["choices"][0] for chunk in self.chunks(**body)]
            assert "".join(piece["text"] for piece in pieces) == whole["text"]
            assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
            return whole
        with self.openai.chat.completions.stream(model="", messages=[], extra_body=body) as stream:
            [joined] = stream.until_done().current_completion_snapshot.choices
        message = whole["message"]
        assert (joined.message.content or "", joined.finish_reason) == (
            message["content"] or "",
            whole["finish_reason"],
        )
        assert getattr(joined.message, "reasoning_content", None) == message.get("reasoning_content")
        streamed_calls = [(call.function.name, call.function.arguments) for call in joined.message.tool_calls or ()]
        assert streamed_calls == calls_of(whole)
        return whole


def calls_of(choice):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in choice["message"].get("tool_calls", ())
    ]
