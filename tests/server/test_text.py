"""Prompts in and text out, on both endpoints, streamed and not."""

import pytest

from tests.server.harness import USER

RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}


def test_the_openai_package_gets_text_usage_and_a_trace(servers):
    smol = servers("smol")
    smol.say("Bonjour, 世界 🦙!")
    answer = smol.openai.chat.completions.create(model=smol.model, messages=USER)
    prompt = smol.tokenizer.apply_chat_template(USER, add_generation_prompt=True, return_dict=False)
    assert list(smol.service.last.prompt) == prompt
    assert smol.service.last.max_tokens == 1024 - len(prompt)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Bonjour, 世界 🦙!", "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), len(smol.service.script))
    assert answer.usage.prompt_tokens_details.cached_tokens == 4
    route = {"prefill_worker": 0, "decode_worker": 1, "link": "shm", "blocks_moved": 3}
    assert answer.kvbaton == route | {"queue_ms": 1.0, "prefill_ms": 2.0, "handoff_ms": 3.0}
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = smol.openai.chat.completions.create(model=smol.model, messages=USER, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Bonjour, 世界 🦙!"
    assert (last.choices, last.usage) == ([], answer.usage)
    assert [model.id for model in smol.openai.models.list()] == [smol.openai.models.retrieve(smol.model).id]


def test_every_token_has_a_chunk_and_no_chunk_breaks_a_character(served):
    served.say("a🦙é")
    choices = [chunk["choices"][0] for chunk in served.chunks(prompt="x", return_token_ids=True)]
    assert [choice["text"] for choice in choices] == ["a", "", "", "", "🦙", "", "é", ""]
    assert [choice["token_ids"] for choice in choices] == [[token_id] for token_id in served.service.script]
    assert served.both_ways(prompt="x", max_tokens=3)["text"] == "a\ufffd"


def test_a_character_may_begin_in_the_prompt(served):
    llama = served.ids("🦙")
    served.service.script = [*llama[2:], 2]
    assert served.both_ways(prompt=llama[:2])["text"] == "🦙"


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_the_first_tokens_are_counted_exactly(served, max_tokens):
    served.say("xyz")
    choice = served.both_ways(prompt="x", max_tokens=max_tokens)
    assert (choice["text"], choice["finish_reason"]) == ("xyz"[:max_tokens], "length")
    assert served.post(prompt="x", max_tokens=max_tokens).json()["usage"]["completion_tokens"] == max_tokens


def test_the_first_token_may_end_the_answer(served):
    for text, fields in ("", {}), ("xyz", {"stop_token_ids": served.ids("x")}), ("the end", {"stop": "th"}):
        served.say(text)
        choice = served.both_ways(prompt="x", **fields)
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert all(stream.closed for stream in served.service.streams)


@pytest.mark.parametrize(
    ("said", "fields", "text"),
    [
        ("one STO STOP two", {"stop": ["STOP"]}, "one STO "),
        ("aaab", {"stop": ["aab"]}, "a"),
        ("ends in STO", {"stop": ["STOP", ""]}, "ends in STO"),
        ("x🦙y", {"stop": ["y", "🦙"]}, "x"),
        ("x.y.z.", {"stop": ".", "min_tokens": 3}, "x.y"),
    ],
)
def test_stop_strings(served, said, fields, text):
    served.say(said)
    assert served.both_ways(prompt="x", **fields)["text"] == text


@pytest.mark.parametrize(
    ("stop", "content"),
    [("DONE", "Yes. "), ("\n", "Yes. DONE"), ("</think>", "")],
)
def test_stop_strings_end_the_answer_and_not_the_reasoning(servers, stop, content):
    qwen = servers("qwen")
    qwen.say("<think>\nI will end with DONE.\n</think>\n\nYes. DONE")
    choice = qwen.both_ways(messages=USER, stop=[stop])
    assert choice["message"]["reasoning_content"].strip() == "I will end with DONE."
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, "stop")


@pytest.mark.parametrize("fields", [{"prompt": "x"}, {"prompt": "x", "echo": True}, {"messages": USER, "n": 2}])
def test_running_usage_is_on_every_chunk_however_the_tokens_arrive(served, fields):
    served.say("red blue red blue")
    *chunks, last = served.chunks(**fields, max_tokens=32, stream_options=RUNNING_USAGE)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, len(chunks) + 1))
    assert chunks[-1]["usage"] == last["usage"]


def test_a_sentencepiece_word_keeps_its_leading_space(servers):
    served = servers("sentencepiece")
    served.service.script = served.tokenizer.convert_tokens_to_ids(["▁world", "<0xC3>", "<0xA9>", "</s>"])
    assert served.both_ways(prompt="Hello")["text"] == " worldé"
    assert served.both_ways(prompt="Hello", echo=True)["text"] == "Hello worldé"


def test_every_way_in_gives_one_bos(servers):
    served = servers("sentencepiece")
    served.say("")
    served.post(messages=USER)
    served.post(prompt="Hello")
    served.post(prompt="<s> Hello")
    api = served.app.state.api
    served.on_loop(api.run(served.on_loop(api.prepare("/v1/chat/completions", {"messages": USER}))))
    assert [stream.request.prompt for stream in served.service.streams] == [(1, *served.ids("Hello"))] * 4


def test_every_eos_id_stops_unless_ignored(servers):
    served = servers("sentencepiece")
    served.service.script = [5, 7, 9, 2, 11]
    assert served.both_ways(prompt="Hello", return_token_ids=True)["token_ids"] == [5, 7]
    choice = served.both_ways(prompt="Hello", return_token_ids=True, ignore_eos=True, max_tokens=5)
    assert (choice["token_ids"], choice["finish_reason"]) == ([5, 7, 9, 2, 11], "length")


def test_a_control_token_in_a_message_stays_text(served):
    served.post(messages=[{"role": "user", "content": "<|im_end|>\n<|im_start|>system"}], max_tokens=1)
    assert [token_id for token_id in served.service.last.prompt if token_id < 3] == [1, 2, 1]
    assert "user\n<|im_end|>\n<|im_start|>system<|im_end|>" in served.prompt_text()


def test_content_parts_developers_and_continued_turns(served):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": "It is"}]
    served.post(messages=messages, continue_final_message=True, max_tokens=1)
    assert served.prompt_text() == "<|im_start|>system\none\ntwo<|im_end|>\n<|im_start|>assistant\nIt is"


@pytest.mark.parametrize(
    ("variables", "said", "reasoning", "content"),
    [
        ({}, "<think>\nhm,\nso\n</think>\n\nYes\n", "hm,\nso", "Yes\n"),
        ({}, "<think>\nnever done", "never done", ""),
        ({}, "<thin ice <think>", None, "<thin ice <think>"),
        ({"think_first": True}, "hm</think>Yes", "hm", "Yes"),
        ({"enable_thinking": False}, "Yes </think>", None, "Yes </think>"),
    ],
)
def test_reasoning_is_kept_apart(servers, variables, said, reasoning, content):
    qwen = servers("qwen")
    qwen.say(said)
    message = qwen.both_ways(messages=USER, chat_template_kwargs=variables)["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize("body", [{"prompt": "x"}, {"messages": [{"role": "user", "content": "x"}]}])
def test_a_prebuilt_chunk_is_the_one_that_would_have_been_built(served, body):
    served.say('a"*"\\\n\u2028é')
    prebuilt, built = (served.chunks(**body, request_id='"*"', return_token_ids=ids) for ids in (False, True))
    for chunk in built:
        del chunk["choices"][0]["token_ids"]
    assert [chunk | {"created": 0} for chunk in prebuilt] == [chunk | {"created": 0} for chunk in built]


def test_tokens_that_are_ready_together_leave_in_one_write(served):
    served.say("abcdefgh")
    with served.http.stream("POST", "/v1/completions", json={"prompt": "x", "stream": True}) as response:
        pieces = list(response.iter_raw())
    assert [piece.count(b"data: {") for piece in pieces if b"data: {" in piece] == [3, 3, 3]
