"""Opens a front end's model: its checkpoint and tokenizer, with the config's draft model and chat template."""

from dataclasses import replace
from pathlib import Path

import jinja2
from transformers import PreTrainedTokenizerFast

from ..engine.config import Config
from ..engine.errors import StartError
from ..engine.model.checkpoint import open_checkpoint
from ..engine.model.spec import Checkpoint
from ..textfile import BAD_BYTE, decode


def open_model(config: Config, earlier: Checkpoint | None) -> tuple[Checkpoint, PreTrainedTokenizerFast]:
    """`earlier` is what the first front end opened. The others keep to its revision, draft model and chat template."""
    checkpoint, tokenizer = open_checkpoint(config.model, earlier.revision if earlier else config.revision)
    if earlier is None:
        draft = _open_draft(config, tokenizer)
        chat_template = _read_chat_template(config, tokenizer)
    else:
        draft = earlier.draft
        chat_template = earlier.chat_template
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    return replace(checkpoint, draft=draft, chat_template=chat_template), tokenizer


def _open_draft(config: Config, tokenizer: PreTrainedTokenizerFast) -> Checkpoint | None:
    draft_model = config.speculation.draft_model
    if not draft_model:
        return None
    draft, draft_tokenizer = open_checkpoint(draft_model, None)
    if not draft_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
        raise StartError(f"speculation.draft is {draft_model}, whose vocabulary is not that of {config.model}")
    return draft


def _read_chat_template(config: Config, tokenizer: PreTrainedTokenizerFast) -> str | None:
    if config.chat_template is None:
        return None
    problem = f"chat_template is {config.chat_template[:200]}, which"
    try:
        with decode(Path(config.chat_template).expanduser().open("rb")) as file:
            template = file.read()
    except OSError as error:
        raise StartError(f"{problem} should be a Jinja file, but cannot be read: {error.strerror}") from None
    if BAD_BYTE in template:
        raise StartError(f"{problem} is not UTF-8: save it as that")
    if "messages" not in template:
        raise StartError(f"{problem} never reads `messages`, so every chat would get the same prompt")

    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello."}], chat_template=template, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise StartError(f"{problem} is not valid Jinja, at line {error.lineno}: {error.message}") from None
    except Exception:  # it compiles, and a template has every right to refuse this conversation
        pass
    return template
