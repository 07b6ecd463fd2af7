"""Twenty varied schemas, some in the manner of coding agents and of pydantic."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour = Field(description="Its coat", examples=["red"])


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    nickname: str | None = Field(None, max_length=12)


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    place: tuple[float, float]
    seats: dict[Literal["front", "back"], bool]


class Tree(BaseModel):
    leaf: bool
    branches: list["Tree"] = Field(max_length=1)


WORD = {"type": "string", "maxLength": 16}
SAFE = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
SCHEMAS = {
    "person": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "no parameters": {"type": "object", "properties": {}},
    "free object": record(data={"type": "object", "maxProperties": 2}, more={}),
    "huge limits": record(
        text={"type": "string", "maxLength": 2**53},
        list={"type": "array", "items": {"type": "null"}, "maxItems": 10**12},
        size={"type": "integer", "format": "uint64", "minimum": 0, "maximum": 2**64 - 1},
    ),
    "zod": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Where", "minLength": 1},
            "limit": {"anyOf": [{"not": {}}, SAFE], "default": 10},
            "-i": {"type": "boolean"},
            "env": {
                "type": "object",
                "propertyNames": {"type": "string"},
                "additionalProperties": WORD,
            },
        },
        "required": ["path"],
        "additionalProperties": False,
    },
    "shell": record(command={"type": "array", "items": WORD, "minItems": 1, "maxItems": 3}),
    "enum": {"enum": ["yes", "no", 3, None, {"a": [1]}, 'é"\n']},
    "numbers": record(
        share={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        step={"type": "integer", "multipleOf": 5, "minimum": -20, "exclusiveMaximum": 100},
    ),
    "patterns": record(
        code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
        slug={"type": "string", "pattern": r"^[\w\-]+$", "minLength": 2, "maxLength": 8},
    ),
    "formats": record(
        at={"type": "string", "format": "date-time"},
        host={"type": "string", "format": "ipv4"},
        file={"type": "string", "format": "path", "maxLength": 9},
        part={"type": "string", "format": "json-pointer", "maxLength": 9},
    ),
    "nullable": record(a={"type": ["string", "null"], "maxLength": 5}, b={"const": 1.5}),
    "one of types": {"oneOf": [WORD, {"type": "integer"}, record(x={"type": "boolean"})]},
    "one of tags": {"oneOf": [record(op={"const": "add"}, n=SAFE), record(op={"const": "end"})]},
    "all of": {
        "allOf": [{"$ref": "#/definitions/named"}, record(ok={"type": "boolean"})],
        "definitions": {"named": record(name=WORD)},
    },
    "either key": {
        "type": "object",
        "properties": {"a": {"type": "null"}, "b": {"type": "boolean"}},
        "additionalProperties": False,
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "draft 4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": "array",
        "items": [{"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2}, WORD],
        "additionalItems": False,
        "minItems": 1,
    },
    "map": {
        "type": "object",
        "propertyNames": {"pattern": "^x[a-z]$"},
        "additionalProperties": {"type": "boolean"},
        "minProperties": 1,
    },
    **{model.__name__: model.model_json_schema() for model in (Owner, Event, Tree)},
}
