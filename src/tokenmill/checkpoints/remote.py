"""Models on the hub, as far as it describes them without a download."""

from collections.abc import Collection, Mapping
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
    from huggingface_hub import ModelInfo, RepoFile

_UNREACHABLE = "the hub could not be asked about {}"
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
    files: Mapping[str, "RepoFile"]
    """All those of its repository."""

    @property
    def is_gguf(self) -> bool:
        return self.name.tag is not None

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
        return sum(self.files[name].size for name in names if name in self.files)


def models_at(name: ModelName) -> list[RemoteModel]:
    """Every model of a repository. The one that `load` would take for this name is first."""
    return _models(name, hub.ask(name.at_revision, _UNREACHABLE.format(name.id)))


def search(words: str, families: Collection[str], limit: int) -> list[list[RemoteModel]]:
    """`models_at` each supported repository that has these words, most downloaded first."""
    with hub.readable_errors(words, "the hub could not be searched"):
        results = hub.api().list_models(
            search=words,
            sort="downloads",
            limit=_RESULTS_READ * limit,
            expand=["config", "downloads", "gated", "gguf", "safetensors", "sha", "siblings"],
        )
        supported = list(islice((each for each in results if is_supported(each, families)), limit))
    with ThreadPoolExecutor(8) as pool:  # The sizes of each repository's files take a request.
        named = ((model_names.parse(each.id), each) for each in supported)
        asked = [pool.submit(_models, name, each) for name, each in named if name]
    # A repository that cannot be read is left out, unless none can.
    return [each.result() for each in [each for each in asked if not each.exception()] or asked]


def is_supported(repo: "ModelInfo", families: Collection[str]) -> bool:
    """By the architecture that the hub reports."""
    files = [file.rfilename for file in repo.siblings or []]
    with suppress(ModelError):
        if naming.has_safetensors(repo.id, files):
            return (repo.config or {}).get("model_type") in families
        check_architecture(repo.id, str((repo.gguf or {}).get("architecture")))
        return bool(naming.gguf_models(files))
    return False


def _models(name: ModelName, repo: "ModelInfo") -> list[RemoteModel]:
    from huggingface_hub import RepoFile

    # `model_info` can give sizes too, but not on every mirror.
    with hub.readable_errors(name.at_revision, _UNREACHABLE.format(name.id)):
        tree = hub.api().list_repo_tree(name.id, revision=repo.sha, recursive=True)
        files = {each.path: each for each in tree if isinstance(each, RepoFile)}

    def model(tag: str | None, weights: list[str], extras: list[str]) -> RemoteModel:
        return RemoteModel(name._replace(tag=tag), weights, extras, repo, files)

    def gguf(first: str) -> RemoteModel:
        tag = naming.gguf_tags(first, files)[0]
        return model(tag, naming.gguf_shards(first), naming.companions(first, files))

    if name.tag or not naming.has_safetensors(name.at_revision, files):
        tag = name.tag or naming.default_gguf(files)
        chosen = gguf(naming.choose_gguf(name.at_revision, files, tag)[0])
    else:
        index = [] if naming.WEIGHTS in files else [naming.INDEX]
        settings = naming.settings_files(files) + naming.module_files(files) + index
        chosen = model(None, naming.weight_files(files), settings)
    others = (first for first in naming.gguf_models(files) if first not in chosen.weights)
    return [chosen, *map(gguf, others)]
