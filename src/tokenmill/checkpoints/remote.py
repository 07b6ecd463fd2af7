"""Models on the hub, as far as it describes them without a download."""

from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from tokenmill.checkpoints import hub, model_names, naming
from tokenmill.checkpoints.gguf.model import check_architecture
from tokenmill.checkpoints.model_names import ModelName
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo
    from huggingface_hub.hf_api import RepoSibling

_RESULTS_READ = 5
"""How many of the hub's results are read for each that is shown. Many are in other formats."""


@dataclass(frozen=True)
class RemoteModel:
    name: ModelName
    """A GGUF model's has a tag."""
    weights: list[str]
    extras: list[str]
    """The other files that it needs: its settings, or its projector and draft head."""
    repo: "ModelInfo"

    @property
    def is_gguf(self) -> bool:
        return self.name.tag is not None

    @property
    def files(self) -> Mapping[str, "RepoSibling"]:
        """All those of its repository."""
        return _files(self.repo)

    @property
    def bytes(self) -> int:
        return self.size_of([*self.weights, *self.extras])

    @property
    def parameters(self) -> int | None:
        if self.is_gguf:
            return (self.repo.gguf or {}).get("total")
        return self.repo.safetensors.total if self.repo.safetensors else None

    @property
    def is_quantized(self) -> bool:
        return self.is_gguf or "quantization_config" in (self.repo.config or {})

    def size_of(self, names: Collection[str]) -> int:
        files = self.files
        return sum(files[name].size or 0 for name in names if name in files)


def models_at(name: ModelName) -> list[RemoteModel]:
    """Every model of a repository. The one that `load` would take for this name is first."""
    repo = hub.ask(name.at_revision, sizes=True)
    files = _files(repo)
    if name.tag or not naming.has_safetensors(name.at_revision, files):
        tag = name.tag or naming.default_gguf(files)
        chosen = naming.choose_gguf(name.at_revision, files, tag)
        others = (each for each in _models(name, repo) if each.weights != chosen)
        return [_gguf(name, repo, chosen[0]), *others]
    return list(_models(name, repo))


def search(words: str, families: Collection[str], limit: int) -> list[list[RemoteModel]]:
    """`models_at` each supported repository that has these words, most downloaded first."""
    with hub.readable_errors(words, "the hub could not be searched"):
        results = hub.api().list_models(
            search=words,
            sort="downloads",
            limit=_RESULTS_READ * limit,
            expand=["config", "gguf", "siblings"],
        )
        supported = (model_names.parse(each.id) for each in results if is_supported(each, families))
        names = list(islice(filter(None, supported), limit))
    with ThreadPoolExecutor(8) as pool:  # Only a request for one repository gives its files' sizes.
        asked = [pool.submit(models_at, name) for name in names]
    # A repository that cannot be read is left out, unless none can.
    return [each.result() for each in [each for each in asked if not each.exception()] or asked]


def is_supported(repo: "ModelInfo", families: Collection[str]) -> bool:
    """By the architecture that the hub reports."""
    files = _files(repo)
    with suppress(ModelError):
        if naming.has_safetensors(repo.id, files):
            return (repo.config or {}).get("model_type") in families
        check_architecture(repo.id, str((repo.gguf or {}).get("architecture")))
        return bool(naming.gguf_models(files))
    return False


def _files(repo: "ModelInfo") -> dict[str, "RepoSibling"]:
    return {file.rfilename: file for file in repo.siblings or []}


def _models(name: ModelName, repo: "ModelInfo") -> Iterator[RemoteModel]:
    files = _files(repo)
    with suppress(ModelError):  # A GGUF file may lie beside weights that have no config.
        if naming.has_safetensors(repo.id, files):
            index = [] if naming.WEIGHTS in files else [naming.INDEX]
            settings = naming.settings_files(files) + naming.module_files(files) + index
            yield RemoteModel(name._replace(tag=None), naming.weight_files(files), settings, repo)
    for first in naming.gguf_models(files):
        yield _gguf(name, repo, first)


def _gguf(name: ModelName, repo: "ModelInfo", first: str) -> RemoteModel:
    files = _files(repo)
    tagged = name._replace(tag=naming.gguf_tags(first, files)[0])
    return RemoteModel(tagged, naming.gguf_shards(first), naming.companions(first, files), repo)
