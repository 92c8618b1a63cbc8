"""A request's body is parsed alike whatever came before it."""

import json
import random

import pydantic_core
import pytest

from rljob.producer.endpoint.body import BodyParser


def outcome(parse, raw):
    try:
        return repr(parse(raw))
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("indent", [None, 1])
def test_bodies_that_grow_change_and_break(indent):
    chance = random.Random(0)
    values = [1, 12, True, 1.0, "a", 'a"],', "é", [], [1], {"messages": [1]}, None] * 5 + [float("nan"), "\ud800"]
    parser = BodyParser()
    items = []
    for _ in range(800):
        items = items[: chance.randint(0, len(items) + 4)] + chance.choices(values, k=chance.randint(0, 2))
        fields = [("messages", items), ("tools", chance.choice(values))]
        raw = json.dumps(chance.choice([dict(fields), dict(fields), dict(fields[::-1]), items]), indent=indent).encode()
        if chance.random() < 0.2:
            place = chance.randrange(len(raw))
            raw = raw[:place] + chance.choice([b"", b",", b"]", b"\xff"]) + raw[place + chance.randint(0, 1) :]
        expected = outcome(lambda text: pydantic_core.from_json(text, allow_inf_nan=False), raw)
        assert outcome(parser.parse, raw) == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_only_what_is_new_is_parsed(indent):
    parser = BodyParser()
    bodies = [{"messages": [{"content": "a"}] * count, "tools": [{}]} for count in (1, 3)]
    first, second = (parser.parse(json.dumps(body, indent=indent).encode()) for body in bodies)
    assert [first, second] == bodies
    assert second["messages"][0] is first["messages"][0] and second["tools"] is first["tools"]
