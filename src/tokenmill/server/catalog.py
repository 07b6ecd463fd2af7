"""The models that a server offers, by the names that requests use."""

import time
from collections.abc import Iterable, Iterator

from starlette.exceptions import HTTPException

from tokenmill.errors import ModelError
from tokenmill.library import Model


class Catalog:
    def __init__(self, models: Iterable[Model]) -> None:
        self.created = int(time.time())
        self._models: dict[str, Model] = {}
        for model in models:
            if model.name in self._models:
                raise ModelError(f"two models are named {model.name}, so no request could choose")
            self._models[model.name] = model

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def find(self, name: str | None) -> Model:
        """A request that names no model gets the first. A lone model answers to any name."""
        if not name or len(self._models) == 1:
            return next(iter(self))
        if name not in self._models:
            offered = ", ".join(self._models)
            raise HTTPException(404, f"no model is named {name[:200]!r}: this server has {offered}")
        return self._models[name]
