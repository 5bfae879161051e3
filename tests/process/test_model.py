"""The config's chat template."""

import asyncio

import pytest

from kvbaton import StartError
from kvbaton.engine.config import Config
from kvbaton.jobs.identity import Model
from kvbaton.process.model import open_model
from tests.checkpoints import tiny_checkpoint

TEMPLATE = "Frage über\n{{ messages[0].content }}"


@pytest.fixture
def opened(tmp_path):
    model = tiny_checkpoint(tmp_path / "model")

    def open_with(data, earlier=None):
        path = tmp_path / "own.jinja"
        if data is not None:
            path.write_bytes(data)
        return open_model(Config(model=model, chat_template=None if data is None else path), earlier)

    return open_with


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_is_read_as_editors_save_it(opened, encoding, newline):
    _, tokenizer = opened(TEMPLATE.replace("\n", newline).encode(encoding))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "x"}], tokenize=False) == "Frage über\nx"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "never reads `messages`"),
        (b"\n{% for m in messages %}", "at line 2"),
        (TEMPLATE.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_one_fails_the_start(opened, data, message):
    with pytest.raises(StartError, match=message):
        opened(data)


def test_a_template_in_place_of_its_file_is_named(tmp_path):
    with pytest.raises(StartError, match="should be a Jinja file"):
        open_model(Config(model=tiny_checkpoint(tmp_path), chat_template=TEMPLATE), None)


def test_a_restarted_head_keeps_the_first_ones(opened):
    first, _ = opened(TEMPLATE.encode())
    _, tokenizer = opened(b"edited {{ messages }}", earlier=first)
    assert tokenizer.chat_template == TEMPLATE


def test_a_job_knows_the_quantization_that_it_began_with(opened):
    async def identity(quantization):
        return await Model(opened(None)[0], quantization).identity()

    assert len({asyncio.run(identity(quantization)) for quantization in ("auto", "int8", "int4")}) == 3


def test_a_job_knows_the_template_that_it_began_with(opened):
    async def identity(data):
        return await Model(opened(data)[0]).identity()

    own, same, other, plain = (
        asyncio.run(identity(data)) for data in (b"{{messages}}",) * 2 + (b"!{{messages}}", None)
    )
    assert own == same and len({own, other, plain}) == 3
