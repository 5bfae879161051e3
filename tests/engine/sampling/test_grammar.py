import json
import subprocess
import sys

import pytest
from llguidance import LLMatcher

from kvbaton.engine.errors import RequestError
from kvbaton.engine.sampling.grammar import Grammars

from .conftest import EOS, OTHER_EOS, TOKENIZER, VOCAB, new_sampler, random_logits, sample_request

STOPS = frozenset({EOS, OTHER_EOS})
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PERSON = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})


def generate(step, seed, grammar=PERSON, **fields):
    output = []
    while not STOPS.intersection(output):
        row = sample_request(
            len(output), [1, 2, *output], seed=seed, temperature=1, grammar=grammar, stop_ids=STOPS, **fields
        )
        (result,) = step(random_logits(1, seed * 1000 + len(output)), [row])
        assert result.error is None
        output.append(result.token_id)
    return output


def test_output_follows_the_schema(sample, many):
    for seed in range(many(10)):  # all under one sequence id, so each also finds the last one's matcher out of step
        output = generate(sample, seed)
        person = json.loads(TOKENIZER.decode(output))
        assert max(output) <= OTHER_EOS
        assert len(person["name"]) <= 6
        assert 0 <= person["age"] <= 99


def test_state_survives_a_move_to_another_sampler_and_a_replay():
    one = new_sampler()

    def steady(logits, requests):
        return one.sample(logits, [(0, requests[0])]).results()

    def moved(logits, requests):
        return new_sampler().sample(logits, [(0, requests[0])]).results()

    def replayed(logits, requests):
        steady(logits.clone(), requests)
        if requests[0].position % 3 == 0:
            one.retire([0, 99])
        return steady(logits, requests)

    assert generate(steady, 5) == generate(moved, 5) == generate(replayed, 5)


def test_min_tokens_holds_until_the_grammar_is_finished(sample):
    assert TOKENIZER.decode(generate(sample, 0, LLMatcher.grammar_from_regex("a{1,9}"), min_tokens=50)) == "a" * 9


@pytest.mark.parametrize("tail", [[], [EOS], [OTHER_EOS, EOS, EOS]])
def test_a_finished_grammar_allows_every_eos_and_nothing_else(tail):
    output = (*TOKENIZER.encode("no").ids, *tail)
    allowed = Grammars(TOKENIZER.to_str(), VOCAB, STOPS).allowed(0, LLMatcher.grammar_from_regex("yes|no"), output)
    assert set(allowed.nonzero()[0]) == STOPS


def test_a_grammar_error_fails_its_row_alone(sample):
    requests = [
        sample_request(grammar="start: missing"),
        sample_request(1, TOKENIZER.encode("x").ids, grammar=PERSON),
        sample_request(grammar=PERSON),
    ]
    invalid, violated, good = sample(random_logits(3), requests)
    assert "missing" in invalid.error
    assert "grammar" in violated.error
    assert TOKENIZER.decode([good.token_id]) == "{"


@pytest.mark.parametrize(
    "grammar",
    ["", "{", "start: \ud800", LLMatcher.grammar_from_regex("("), LLMatcher.grammar_from_json_schema({"type": "x"})],
)
def test_check_refuses(grammar):
    grammars = Grammars(TOKENIZER.to_str(), VOCAB, STOPS)
    grammars.check(PERSON)
    with pytest.raises(RequestError, match="grammar"):
        grammars.check(grammar)


def test_the_import_is_light():
    code = (
        "import sys, kvbaton.engine.sampling.grammar; print({'torch', 'llguidance', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
