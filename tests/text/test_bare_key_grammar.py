"""The grammar for Gemma's arguments allows what a schema allows, and what it allows reads as valid JSON."""

import json
import random

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.engine.errors import RequestError
from kvbaton.engine.sampling.grammar import Grammars
from kvbaton.text.conversation import Tool
from kvbaton.text.grammar import AllowedCalls, build_grammar
from kvbaton.text.prompt import Opening
from kvbaton.text.reasoning import Thinking
from kvbaton.text.tool_formats import GEMMA
from kvbaton.text.tools import ToolParser
from kvbaton.text.vocabulary import Vocabulary
from tests.text.stand_ins import GEMMA_TAGS

Q = '<|"|>'
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "maxLength": 3}


def record(required=(), **members):
    return {"type": "object", "properties": members, "required": list(required), "additionalProperties": False}


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


class Model:
    """A vocabulary of bytes and Gemma's tags, under the grammar for one forced call."""

    def __init__(self, parameters, strict=True):
        symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<eos>", *GEMMA_TAGS])
        self.vocabulary = Vocabulary(self.tokenizer)
        self.eos_id = self.vocabulary.added_ids["<eos>"]
        self.tools = [Tool("save", parameters=parameters, strict=strict)]
        calls = AllowedCalls(GEMMA, self.tools, required=True, parallel=False)
        self.grammar = build_grammar(None, calls, Opening(Thinking.OVER), self.vocabulary.added_ids)
        self.grammars = Grammars(self.tokenizer.to_str(), self.tokenizer.get_vocab_size(), frozenset({self.eos_id}))
        self.grammars.check(self.grammar)

    def allowed(self, output):
        return self.grammars.allowed(0, self.grammar, tuple(output))

    def may_write(self, arguments):
        token_ids = self.tokenizer.encode(f"<|tool_call>call:save{arguments}<tool_call|><eos>").ids
        return all(self.allowed(token_ids[:place])[token_id] for place, token_id in enumerate(token_ids))

    def random_arguments(self, seed):
        rng, output = random.Random(seed), []
        while (token_id := int(rng.choice(self.allowed(output).nonzero()[0]))) != self.eos_id:
            output.append(token_id)
        _, [call] = ToolParser(GEMMA, self.tools, parallel=False).feed(self.vocabulary.decode(output), last=True)
        return json.loads(call.arguments)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (WORD, [f"{Q}{Q}", f'{Q}"}}\n{Q}'], [f"{Q}abcd{Q}", "abc", '"a"', "1"]),
        ({"type": "string", "pattern": "^a+$"}, [f"{Q}aa{Q}"], [f"{Q}ab{Q}"]),
        ({"enum": ["km", "", 1, None]}, [f"{Q}km{Q}", f"{Q}{Q}", "1", "null"], [f"{Q}1{Q}", "2"]),
        ({"const": {"b": [1, "x"], "a": True}}, [f"{{a:true,b:[1,{Q}x{Q}]}}"], ["{}"]),
        (DIGIT, ["9"], ["10", "1.5", f"{Q}1{Q}"]),
        ({"anyOf": [WORD, {"type": "null"}]}, ["null", f"{Q}a{Q}"], ["true"]),
        (array(DIGIT), ["[]", "[1,2,3]"], ["[1,]", "[,1]", "[true]"]),
        (array(DIGIT, minItems=2, maxItems=3), ["[1,2]", "[1,2,3]"], ["[]", "[1]", "[1,2,3,4]"]),
        (array(DIGIT, maxItems=1), ["[]", "[1]"], ["[1,2]"]),
        (array(DIGIT, maxItems=0), ["[]"], ["[1]"]),
        (record(c=DIGIT, B=DIGIT, a=DIGIT), ["{}", "{c:1}", "{a:1,c:1}", "{a:1,B:1,c:1}"], ["{,c:1}", "{a:1,}"]),
        (record(["b"], a=DIGIT, b=DIGIT, c=DIGIT), ["{b:1}", "{a:1,b:1}", "{b:1,c:1}"], ["{}", "{a:1,c:1}"]),
        (record(["x:y"], **{"x:y": DIGIT}), [f"{{{Q}x:y{Q}:1}}"], ["{x:y:1}"]),
        ({"type": "object", "additionalProperties": DIGIT}, ["{}", "{a b:1,c-d:2}"], ["{a:true}", "{:1}"]),
        ({}, ["1.5", f"[{{a:[{Q}x{Q},null]}}]"], ["x", "[1"]),
        ({"anyOf": [DIGIT, array({"$ref": "#"})]}, ["[{it:[{it:1}]}]"], ["[{}]"]),
    ],
)
def test_a_value_is_held_to_its_schema(schema, allowed, forbidden):
    model = Model(record(["it"], it=schema))
    assert [value for value in allowed + forbidden if model.may_write(f"{{it:{value}}}")] == allowed


def test_a_tool_without_parameters_takes_none():
    model = Model(None)
    assert model.may_write("{}") and not model.may_write("{a:1}")


def test_random_tokens_make_valid_arguments():
    pet = record(["name"], name=WORD, legs=DIGIT, young=array({"$ref": "#/$defs/pet"}, maxItems=1))
    members = {"pets": array({"$ref": "#/$defs/pet"}, minItems=1, maxItems=2), "a:b": {"enum": ["x", 2]}, "c,[d]": WORD}
    schema = record(["pets"], **members) | {"$defs": {"pet": pet}}
    model = Model(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert [seed for seed in range(50) if not validator.is_valid(model.random_arguments(seed))] == []


@pytest.mark.parametrize(
    ("schema", "keyword", "written"),
    [
        (array(DIGIT, uniqueItems=True), "uniqueItems", "[1,1]"),
        (array(DIGIT, maxItems=2**63), "maxItems", "[1]"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "maxLength", f"{Q}ab{Q}"),
        ({"type": "string", "format": "date"}, "format", f"{Q}x{Q}"),
        ({"allOf": [DIGIT]}, "allOf", "true"),
        ({"$ref": "#/$defs/missing"}, "ref", "true"),
        (record(a=DIGIT) | {"anyOf": [{"required": ["a"]}]}, "anyOf", "{}"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(schema, keyword, written):
    parameters = record(["it"], it=schema)
    assert Model(parameters, strict=False).may_write(f"{{it:{written}}}")
    with pytest.raises(RequestError, match=keyword):
        Model(parameters)


def test_the_widest_and_deepest_schemas_compile():
    keys = [f"key{index:04}" for index in range(4900)]
    wide = record(keys[::100], **{key: {} for key in keys})
    assert Model(wide).may_write("{" + ",".join(f"{key}:1" for key in [*keys[::100], keys[-1]]) + "}")
    links = {f"link{index}": array({"$ref": f"#/$defs/link{index + 1}"}) for index in range(240)}
    deep = record(it={"$ref": "#/$defs/link0"}) | {"$defs": links | {"link240": DIGIT}}
    assert Model(deep, strict=False).may_write("{it:[[[]]]}")
    with pytest.raises(RequestError, match="depth"):
        Model(deep)
