"""Small templates that have the tags and the habits of their families' own."""

CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = DEEPSEEK_TAGS = [
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
]
GEMMA_TAGS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"]
PLAIN_TURNS = "{% for message in messages %}|{{ message.role }} {{ message.content }}{% endfor %}"

# A turn's content follows its calls. Thinking is off unless it is asked for, and is left open after a result.
GEMMA = """{# <|"|> #}{{ tools | tojson }}{% for message in messages %}|{{ message.role }}
{%- if message.reasoning_content %}<|channel>thought {{ message.reasoning_content }}<channel|>{% endif %}
{%- for call in message.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}
{{- call.function.arguments | tojson }}{% endfor %} {{ message.content }}{% endfor %}
{%- if think_first %}{{ "<|channel>thought\\n" }}
{%- elif not enable_thinking and messages[-1].role != "tool" %}{{ "<|channel>thought\\n<channel|>" }}{% endif %}"""
# These read no `tools`, and take a call's arguments only as text.
DEEPSEEK = (
    PLAIN_TURNS
    + '{% for call in messages[-2:][0].tool_calls or [] %}{{ "'
    + CALLS_BEGIN
    + '" + call.function.arguments }}{% endfor %}{{ "<think>" if thinking else "</think>" }}'
)
DEEPSEEK_FENCED = "{# ```json #}" + DEEPSEEK
FUNCTOOLS = "Call these with functools[...]: {{ tools | tojson }}" + PLAIN_TURNS
GRANITE_THINKING = (
    "{# <|tool_call|> <|start_of_role|> #}{{ tools | tojson }}"
    "{% if thinking %}Use <think></think>, then <response></response>.{% endif %}" + PLAIN_TURNS
)
# It refuses a call that has both content and reasoning.
HARMONY = """{# <|channel|> <|end|> functions. #}{{ tools | tojson }}{% for message in messages %}
{%- if message.tool_calls and message.content and message.reasoning_content %}{{ raise_exception("both") }}{% endif %}
{{- message.content }}{{ message.tool_calls or "" }}{% endfor %}"""
MISTRAL_THINKING = "{# [TOOL_CALLS] [ARGS] [THINK][/THINK] #}{{ tools | tojson }}" + PLAIN_TURNS
HERMES = '{# <tool_call> #}{% for tool in tools or [] %}{{ "Use: " + tool.function.description }}{% endfor %}'

FAMILIES = {  # template, added tokens, special tokens
    "gemma": (GEMMA, [], GEMMA_TAGS),
    "deepseek": (DEEPSEEK, [*DEEPSEEK_TAGS, "<think>", "</think>"], []),
    "deepseek-fenced": (DEEPSEEK_FENCED, ["<think>", "</think>"], DEEPSEEK_TAGS),
    "deepseek-distilled": (DEEPSEEK_FENCED, ["<think>", "</think>"], []),
    "harmony-strict": (HARMONY, [], ["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>"]),
    "hermes": (HERMES, [], []),
    "mistral-thinking": (MISTRAL_THINKING, [], ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]),
    "functools": (FUNCTOOLS, [], []),
    "granite-thinking": (GRANITE_THINKING, [], ["<|tool_call|>", "<|start_of_role|>"]),
}
