"""Servers are made once, on first use, and each test gets them with a fresh script."""

import dataclasses
import functools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from kvbaton.engine.model.checkpoint import open_checkpoint
from tests.checkpoints import CHAT_TEMPLATE, tiny_checkpoint
from tests.server.harness import SMOL, Served
from tests.text import stand_ins

# Each stands for a family's template: it has that family's tags, and shows all that it is given.
SHOW_ALL = "{{ tools | tojson }}{{ messages | tojson }}"
QWEN3 = (
    "{# <tool_call> #}" + SHOW_ALL + "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% elif think_first %}<think>\n{% endif %}"
)
# These three do what their families' templates do with a history.
QWEN3_HISTORY = """{{ tools | tojson }}{# <tool_call> #}{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == "assistant" and "</think>" in message.content %}
{%- set parts = message.content.split("</think>") %}
{%- if loop.last %}{{ "<think>\\n" + parts[0].split("<think>")[-1].strip("\\n") + "\\n</think>\\n\\n" }}{% endif %}
{{- parts[-1].lstrip("\\n") }}{% else %}{{ message.content }}{% endif %}{{ message.tool_calls or "" }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
LLAMA3_HISTORY = """{{ tools | tojson }}{% for message in messages %}{% if "tool_calls" in message %}
{%- if message.tool_calls | length != 1 %}{{ raise_exception("only single tool calls") }}{% endif -%}
|call {{ message.tool_calls[0].function.arguments | tojson }}{% elif message.role == "tool" -%}
|ipython {{ message.content }}{% else %}|{{ message.role }} {{ message.content | trim }}{% endif %}{% endfor %}"""
MISTRAL_HISTORY = """{{ tools | tojson }}{% for message in messages %}
{%- if message.role == "assistant" and (not message.content) == (not message.tool_calls) %}
{{- raise_exception("either content or calls") }}{% endif %}
{%- if message.role == "tool" and message.tool_call_id | length != 9 %}{{ raise_exception("a bad id") }}{% endif %}
{{- message.content }}{% for call in message.tool_calls or [] -%}
[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}{% endfor %}"""
GRANITE_HISTORY = """{# <|tool_call|> #}{{ tools | tojson }}{% for message in messages -%}
<|start_of_role|>{{ message.role }} {{ message.content }}{% endfor %}"""
HARMONY_HISTORY = """{% for tool in tools or [] %}{{ "// " + tool.function.description }}{% endfor %}
{%- for message in messages %}<|start|>{{ message.role }}{% if message.tool_calls -%}
<|channel|>analysis<|message|>{{ message.content }}<|end|><|start|>assistant to=functions.
{{- message.tool_calls[0].function.name }}<|message|>{{ message.tool_calls[0].function.arguments | tojson }}
{%- else %}<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
HARMONY_TAGS = ["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>"]
GLM_TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
QWEN_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
FAMILIES = {  # template, added tokens, special tokens
    **stand_ins.FAMILIES,
    "plain": (CHAT_TEMPLATE, [], []),
    "qwen": (QWEN3, QWEN_TAGS, []),
    "qwen-history": (QWEN3_HISTORY, QWEN_TAGS, []),
    "llama-history": (LLAMA3_HISTORY, [], ["<|python_tag|>"]),
    "mistral-call-id": (MISTRAL_HISTORY, [], ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]),
    "variables": ("{{ messages[0].content }} {{ reasoning_effort }} {{ verbosity }} {{ documents | tojson }}", [], []),
    "llama": ("{# ipython #}" + SHOW_ALL, [], ["<|python_tag|>"]),
    "mistral": ("{# [TOOL_CALLS] #}" + SHOW_ALL, [], ["[TOOL_CALLS]"]),
    "mistral-args": ("{# [TOOL_CALLS] [ARGS] #}" + SHOW_ALL, [], ["[TOOL_CALLS]", "[ARGS]"]),
    "mistral-think": ("{# [THINK][/THINK] #}" + SHOW_ALL, [], ["[THINK]", "[/THINK]"]),
    "granite": (GRANITE_HISTORY, [], ["<|tool_call|>", "<|start_of_role|>"]),
    "glm": ("{# <tool_call> <arg_key> #}" + SHOW_ALL, GLM_TAGS, []),
    "glm-one-line": ("{# <tool_call> </arg_key><arg_value> #}" + SHOW_ALL, GLM_TAGS, []),
    "qwen-xml": ("{# <tool_call> <function= <parameter= #}" + SHOW_ALL, QWEN_TAGS[:2], []),
    "harmony": (HARMONY_HISTORY, [], HARMONY_TAGS),
}


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: `▁` for a space, single bytes as a fallback, and a BOS added to every text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁Hello", "▁world", "▁"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = "{{ bos_token }}{% for message in messages %} {{ message.content }}{% endfor %}"
    return tokenizer


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    folder = str(tiny_checkpoint(tmp_path_factory.mktemp("model")))
    started = []

    def start(family):
        checkpoint, tokenizer = open_checkpoint(SMOL if family == "smol" else folder)
        if family == "smol":
            return Served(checkpoint, tokenizer)
        changes = {"name": "org/tiny", "spec": dataclasses.replace(checkpoint.spec, vocab_size=280)}
        if family == "sentencepiece":
            tokenizer = sentencepiece_tokenizer()
            changes |= {"eos_ids": frozenset({2, 7}), "sampling_defaults": {"temperature": 0.6, "top_k": 20}}
        else:
            tokenizer.chat_template, added, special = FAMILIES[family]
            tokenizer.add_tokens(added)
            tokenizer.add_tokens(special, special_tokens=True)
        return Served(checkpoint, tokenizer, tokenizer_json=tokenizer.backend_tokenizer.to_str(), **changes)

    @functools.cache
    def server(family):
        started.append(start(family))
        return started[-1]

    def fresh(family):
        server(family).service.reset()
        return server(family)

    yield fresh
    for served in started:
        served.crash()


@pytest.fixture
def served(servers):
    return servers("plain")
