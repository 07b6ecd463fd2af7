"""Lists the items that a stored response was made from, a page at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenmill.errors import RequestError
from tokenmill.server.apis.responses.built_in import BUILT_INS
from tokenmill.server.apis.responses.store import StoredResponse
from tokenmill.server.handling.bodies import refusal


class _Query(BaseModel):
    model_config = ConfigDict(defer_build=True)

    after: str = ""
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


QUERY = {name: field.annotation for name, field in _Query.model_fields.items()}


def page(responses: Sequence[StoredResponse], given: Mapping[str, str]) -> dict[str, Any]:
    """`responses` is a conversation, oldest first. The last one's output is not listed."""
    try:
        query = _Query.model_validate(dict(given))
    except ValidationError as error:
        raise refusal(error) from None
    items = [item for response in responses for item in _items_of(response)]
    del items[len(items) - len(json.loads(responses[-1].reply)["output"]) :]
    if query.order == "desc":
        items.reverse()
    if query.after:
        if query.after not in (ids := [item["id"] for item in items]):
            raise RequestError(f"after: this response has no input item {query.after!r:.60}")
        del items[: ids.index(query.after) + 1]
    shown = items[: query.limit]
    return {
        "object": "list",
        "data": shown,
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
        "has_more": len(shown) < len(items),
    }


def _items_of(response: StoredResponse) -> Iterator[dict[str, Any]]:
    for index, item in enumerate(json.loads(response.items)):
        # A request's calls of built-in tools are all stored with their arguments in `action`.
        if (tool := BUILT_INS.get(item["type"].removesuffix("_call"))) and "action" in item:
            item[tool.arguments_field] = item.pop("action")
        yield {"id": f"item_{response.id.removeprefix('resp_')}{index}", **item}
