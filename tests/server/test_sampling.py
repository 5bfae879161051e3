"""What reaches the cluster for each field, and the logprobs that come back."""

import msgspec
import pytest

from kvbaton.engine.request import Sampling
from tests.server.harness import USER, logprobs_of


def test_every_sampling_field_reaches_the_cluster(served):
    fields = {"seed": 9, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "min_tokens": 2}
    fields |= {"presence_penalty": 0.2, "frequency_penalty": -0.3, "repetition_penalty": 1.1}
    unused = {"user": "me", "metadata": {"a": "b"}, "store": True, "reasoning_effort": None}
    rest = {"logit_bias": {"70": -100}, "stop_token_ids": [8], "cache_salt": "team", "max_completion_tokens": 5}
    assert served.post(messages=USER, **fields, **unused, **rest).status_code == 200
    request = served.service.last
    assert request.sampling == Sampling(**fields, logit_bias=((70, -100.0),), stop_ids=frozenset({2, 8}))
    assert (request.cache_salt, request.max_tokens, request.forks) == ("team", 5, False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"temperature": 0.6, "top_k": 20, "top_p": 1}),  # the model's own
        ({"temperature": 0, "top_k": -1}, {"temperature": 0, "top_k": None}),
        ({"top_k": 10**30, "seed": -1}, {"top_k": None, "seed": 2**64 - 1}),
        ({"top_p": 0}, {"top_k": 1, "top_p": 1}),
    ],
)
def test_defaults_and_edge_values(servers, fields, expected):
    served = servers("sentencepiece")
    served.post(prompt="Hello", **fields)
    assert expected.items() <= msgspec.structs.asdict(served.service.last.sampling).items()
    assert served.service.last.max_tokens == 16


def test_prompts_times_n_choices_each_with_a_seed_of_its_own(served):
    body = {"prompt": [[5, 6, 7], [8, 9]], "n": 2, "seed": 3, "max_tokens": 7}
    answer = served.post(**body).json()
    requests = [stream.request for stream in served.service.streams]
    assert [request.prompt for request in requests] == [(5, 6, 7)] * 2 + [(8, 9)] * 2
    assert len({request.sampling.seed for request in requests}) == 4
    assert all(request.forks for request in requests)
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (5, 28)
    texts = [""] * 4
    for chunk in served.chunks(**body):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == [choice["text"] for choice in answer["choices"]]
    assert served.post(prompt="x").json()["choices"] != served.post(prompt="x").json()["choices"]


def test_chat_logprobs_name_each_byte_of_a_character(served):
    served.say("é")
    answer = served.openai.chat.completions.create(model=served.model, messages=USER, logprobs=True, top_logprobs=2)
    entries = answer.choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"]
    assert bytes(entries[0].bytes + entries[1].bytes) == "é".encode()
    assert [entry.logprob for entry in entries] == [logprobs_of(i, 0).chosen for i in served.service.script]
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -1.5]


@pytest.mark.parametrize(("max_tokens", "generated"), [(0, []), (1, [2])])
def test_echo_scores_the_prompt(served, max_tokens, generated):
    """lm-evaluation-harness drops the last entry unseen, so an EOS must have one too."""
    served.say("")
    prompt = served.ids("the cat")
    for given in [prompt], "the cat":
        body = {"prompt": given, "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": max_tokens}
        choice = served.both_ways(**body)
        logprobs = choice["logprobs"]
        assert (choice["text"], served.service.last.score_prompt) == ("the cat", True)
        assert logprobs["token_logprobs"] == [None, *(logprobs_of(i, 0).chosen for i in prompt[1:] + generated)]
        assert (logprobs["tokens"][:4], logprobs["text_offset"][:4]) == (["the", " ", "c", "at"], [0, 3, 4, 5])
        assert logprobs["top_logprobs"][0] is None and len(logprobs["top_logprobs"][1]) == 6
        assert served.post(**body).json()["usage"]["completion_tokens"] == max_tokens


def test_logprobs_without_echo_keep_the_prefix_cache(served):
    served.say("x")
    assert served.both_ways(prompt="y", logprobs=0)["logprobs"]["tokens"] == ["x", "<|im_end|>"]
    assert not served.service.last.score_prompt
