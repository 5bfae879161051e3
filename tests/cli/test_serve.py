"""`kvbaton serve` with a model and flags, as vLLM's users write them."""

import json
import shlex
import signal
import subprocess
import sys

import openai
import pytest

from kvbaton.cli import main
from kvbaton.engine.config import Config, key_types
from kvbaton.engine.errors import StartError
from tests.checkpoints import tiny_checkpoint


@pytest.fixture
def serve(monkeypatch, capsys, tmp_path):
    """Returns the config that the command would start, or its error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.yaml").write_text("model: filed\nkv: {memory: 1GiB, block_size: 8}\n")

    def run(line):
        started = []

        def start(config, *args, **kwargs):
            started.append(config)
            raise StartError("far enough")

        monkeypatch.setattr("kvbaton.cli.serve.Daemon", start)
        assert main(["serve", *shlex.split(line)]) == 1
        error = capsys.readouterr().err
        return started[0] if started else error

    return run


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            "Qwen/Qwen3-8B --port 8001 --tensor-parallel-size 2 --max-model-len 8192",
            {"model": "Qwen/Qwen3-8B", "server": {"port": 8001}, "tensor_parallel": 2, "max_model_len": 8192},
        ),
        ("m -tp 2 -dp=4 --max_num_seqs 8", {"model": "m", "tensor_parallel": 2, "workers": 4, "max_batch": 8}),
        (
            "m --max-model-len 8K --max-num-batched-tokens 2k",
            {"model": "m", "max_model_len": 8192, "chunk_tokens": 2000},
        ),
        ("m --max-model-len -1 --dtype half", {"model": "m", "dtype": "float16"}),
        ("--model m --ratio 1:3 --revision 0123", {"model": "m", "ratio": "1:3", "revision": "0123"}),
        ("m --served-model-name a b", {"model": "m", "served_model_name": ["a", "b"]}),
        ("m --served-model-name a", {"model": "m", "served_model_name": "a"}),
        ("""m --allowed-origins '["*"]'""", {"model": "m", "server": {"cors_origins": ["*"]}}),
        ("--allow-keyless m --host ::", {"model": "m", "server": {"allow_keyless": True, "host": "::"}}),
        ("m --workers-min 2 --workers-max 4", {"model": "m", "workers": {"min": 2, "max": 4}}),
        ("m --adapters a=x B=y=z --lora-modules c=w", {"model": "m", "adapters": {"a": "x", "B": "y=z", "c": "w"}}),
        ("file.yaml --block-size 16", {"model": "filed", "kv": {"memory": "1GiB", "block_size": 16}}),
        ("m --config file.yaml", {"model": "m", "kv": {"memory": "1GiB", "block_size": 8}}),
    ],
)
def test_flags_set_keys(serve, line, settings):
    assert serve(line) == Config.parse(settings)


def test_every_key_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    words = set(capsys.readouterr().out.replace(",", " ").split())
    sections = {"slo", "speculation", "kv", "server", "limits", "timeouts", "tracing", "prefill", "decode"}
    assert key_types().keys() - words <= sections


@pytest.mark.parametrize(
    ("line", "messages"),
    [
        ("", ["name a model or a config"]),
        ("absent.yaml", ["cannot read the config absent.yaml"]),
        ("m --model n", ["one model, not both"]),
        ("file.yaml --config file.yaml", ["one config, not both"]),
        ("m --workers 2 --workers-max 4", ["either --workers or --workers-max"]),
        ("m --port eighty", ["'server.port' is 'eighty'"]),
        ("m --adapters folder", ["should be NAME=VALUE"]),
        ("m --adapters a=x a=y", ["gives 'a' twice"]),
        ("m --adapters =x", ["should give each adapter a name"]),
        ("m --quantization awq_marlin", ["'auto' reads"]),
        ("m --adapters a=", ["'adapters.a' is ''"]),
        ("m --served-model-name a b --adapters b=x", ["'b', which is a name of the model itself"]),
        ("m --allowed-origins [*]", ["not a JSON list"]),
        (
            "m --trust-remote-code --tool-call-parser hermes --no-enable-prefix-caching",
            ["own code is never run", "tool calls are always read", "always cached"],
        ),
    ],
)
def test_mistakes_are_named(serve, line, messages):
    error = serve(line)
    assert all(message in error for message in messages), error


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the `openai` package's, of completions
def test_a_real_start_with_names_a_template_a_small_pool_and_a_greedy_model(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", max_position_embeddings=4096)
    (model / "generation_config.json").write_text(json.dumps({"do_sample": False, "temperature": 0.9}))
    (tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }} A:")
    flags = "--port 0 -dp 1 --device cpu --kv-memory 64KiB --served-model-name first second --chat-template own.jinja"
    command = [sys.executable, "-m", "kvbaton", "serve", "model", *flags.split(), "--state-dir", "state"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            url = process.stdout.readline().split()[-1]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            assert [listed.id for listed in client.models.list()] == ["first", "second"]
            messages = [{"role": "user", "content": "A river"}]
            chat = client.chat.completions.create(model="second", messages=messages, max_tokens=8)
            assert chat.model == "first"

            def complete(**settings):
                completion = client.completions.create(model="first", prompt="Q: A river A:", max_tokens=8, **settings)
                return completion.choices[0].text

            assert chat.choices[0].message.content == complete() == complete(temperature=0)
            assert complete(temperature=50, seed=1) != complete()
            limit = client.models.retrieve("first").max_model_len
        finally:
            process.send_signal(signal.SIGINT)
    assert limit < 4096
    assert f"max_model_len is {limit:,}, as a KV pool holds no more" in (tmp_path / "log").read_text()
