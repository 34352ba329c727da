"""The grammar of a tool call, as llguidance enforces it."""

import pytest

from glimmer_local import InputError
from glimmer_local.prompt.tools import read_tools
from glimmer_local.reply.grammars import call_grammar
from glimmer_local.reply.matchers import check_grammars
from glimmer_local.reply.schema_limits import GrammarBudget
from glimmer_local.sampling.grammar_masks import GrammarMasks
from tests.support.serving import invoke

TOY_VOCABULARY = 768


def grammar_for(schema, beside=None):
    """The grammar of a tool `f` whose parameter `a` has this schema. `beside` goes into the tool's own schema."""
    parameters = {"properties": {"n": {"anyOf": [{"type": "integer"}]}, "a": schema}, "$defs": {"e <": {"enum": ["x"]}}}
    tools = read_tools([{"name": "f", "parameters": parameters | (beside or {})}])
    grammar = call_grammar(tools["f"], GrammarBudget())
    check_grammars({"The schema": grammar})
    return grammar


@pytest.fixture(scope="module")
def accepts(tokenizer):
    grammar_masks = GrammarMasks(tokenizer, TOY_VOCABULARY)

    def accepts(grammar, text):
        masks = grammar_masks.masks(grammar)
        allowed, may_end = next(masks)
        for token in tokenizer.encode(text):
            if not allowed[token]:
                return False
            allowed, may_end = masks.send(token)
        return may_end

    return accepts


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"allOf": [{"$ref": "#/$defs/e%20%3C"}]}, "x", "y"),
        ({"$ref": "#/properties/n/anyOf/0"}, "1", "y"),
        ({"type": "array", "items": {"$ref": "#/properties/n"}}, "[1]", '["y"]'),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"n": 1, "a": []}]', "[[], 1"),
        ({"type": "string", "pattern": r"^\d/\$"}, "1/$ each", "1/"),
        ({"type": ["string", "null"], "maxLength": 2}, "null", "abc"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 2}, "null", "abc"),
        ({"type": "integer", "enum": [1, 2], "minimum": 2}, "2", "1"),
    ],
)
def test_a_parameter_is_held_to_its_schema_however_that_is_written(accepts, schema, right, wrong):
    grammar = grammar_for(schema)
    assert accepts(grammar, invoke("f", a=right))
    assert not accepts(grammar, invoke("f", a=wrong))


def test_a_tool_that_lists_no_properties_takes_any_name_for_its_additional_ones(accepts):
    grammar = grammar_for({}, {"properties": {}, "additionalProperties": {"type": "integer"}})
    assert accepts(grammar, invoke("f", x=1, y=2))
    assert not accepts(grammar, invoke("f", x="one"))


@pytest.mark.parametrize(
    ("schema", "beside"),
    [
        ({"type": "string", "not": {"const": "x"}}, {}),
        ({"$ref": "#/$defs/missing"}, {}),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/properties/a"}]}, {}),
        ({}, {"minProperties": 1}),
    ],
)
def test_a_schema_that_no_grammar_can_express_is_refused(schema, beside):
    with pytest.raises(InputError, match="cannot be enforced"):
        grammar_for(schema, beside)


def test_a_grammar_holds_only_the_definitions_that_it_uses():
    assert "unused" not in grammar_for({"type": "array"}, {"$defs": {"d": {"const": "unused"}}})
