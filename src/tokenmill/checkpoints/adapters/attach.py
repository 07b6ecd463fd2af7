"""Attaches adapters to a checkpoint's tensors, so that no model's code needs to know of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.checkpoints.adapters.adapter import LoraAdapter, LoraPair
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.errors import ModelError
from tokenmill.graph import CrossNetwork, Network, lora
from tokenmill.graph.tensor import Integers, Tensor, Update

_WRAPPERS = {"model", "backbone", "language_model", "text_model", "transformer"}
"""Wrapper modules. They are ignored in names, since they depend on the class that was saved."""
_SYNONYMS = {"block_sparse_moe": "mlp", "router": "gate"}
_EMBEDDINGS = ("embed_tokens", "embeddings", "wte")


def attached(checkpoint: Checkpoint, adapters: Sequence[LoraAdapter]) -> dict[str, Tensor]:
    """The checkpoint's tensors, with the adapters' updates on them. An adapter's id is its index.

    Build the network from these, and then call `check_fit`.
    """
    config = checkpoint.config.get("text_config") or checkpoint.config
    tensors = dict(checkpoint.tensors)
    names = {_key(n.removesuffix(".weight")): n for n in tensors if n.endswith(".weight")}
    for table in map(_key, _EMBEDDINGS):
        if table in names:
            names.setdefault(_key("lm_head"), names.pop(table))
    transposed = config.get("model_type") == "gpt2" and not checkpoint.is_gguf

    for id, adapter in enumerate(adapters):
        for module, pair in adapter.layers.items():
            if (name := names.get(_key(module))) is None:
                continue
            tensor, shape = tensors[name], (pair.b.shape[0], pair.a.shape[1])
            needed = tensor.shape[::-1] if transposed and module != "lm_head" else tensor.shape
            if shape != needed:
                reason = f"its {module} has the shape {shape}, and the model's {needed}"
                raise _does_not_fit(adapter, checkpoint, reason)
            if adapter.is_gguf != checkpoint.is_gguf:
                pair = _reorder_value_heads(pair, module, config, checkpoint.is_gguf)
            if tensor.order is not None:
                pair = pair._replace(a=_permuted(pair.a, tensor.order, axis=1))
            tensors[name] = replace(tensor, updates=(*tensor.updates, Update(id, *pair)))
    return tensors


def check_fit(
    checkpoint: Checkpoint, adapters: Sequence[LoraAdapter], network: Network | None
) -> None:
    """Raise if the network that was built from `attached` leaves part of an adapter unused."""
    if network is None or isinstance(network, CrossNetwork):
        raise ModelError(f"{checkpoint.name} takes no adapters: only plain decoders do")
    used = {(update.adapter, update.a.name) for update in lora.updates(network.matrices)}
    for id, adapter in enumerate(adapters):
        unused = [name for name, pair in adapter.layers.items() if (id, pair.a.name) not in used]
        # Training on text leaves zeros in the layers of an image encoder, which add nothing.
        trained = [module for module in unused if adapter.layers[module].b.floats().any()]
        if trained or len(unused) == len(adapter.layers):
            reason = f"{(trained or unused)[0]} is not a linear layer of its text decoder"
            raise _does_not_fit(adapter, checkpoint, reason)


def _key(module: str) -> tuple[str, ...]:
    return tuple(_SYNONYMS.get(part, part) for part in module.split(".") if part not in _WRAPPERS)


def _does_not_fit(adapter: LoraAdapter, checkpoint: Checkpoint, reason: str) -> ModelError:
    return ModelError(f"the adapter {adapter.path} does not fit {checkpoint.name}: {reason}")


def _reorder_value_heads(
    pair: LoraPair, module: str, config: Mapping[str, Any], to_gguf: bool
) -> LoraPair:
    """GGUF and transformers order the value heads of Qwen3.5's recurrent layers differently.

    So an adapter in one format must be reordered for a model in the other.
    """
    if ".linear_attn." not in module or config.get("model_type") == "qwen3_next":
        return pair
    keys, values = config.get("linear_num_key_heads", 16), config.get("linear_num_value_heads", 32)
    per_head = module.endswith(("in_proj_a", "in_proj_b"))
    size = 1 if per_head else config.get("linear_value_head_dim", 128)
    half, axis = ("a", 1) if module.endswith("out_proj") else ("b", 0)
    tensor: Tensor = getattr(pair, half)

    order = np.arange(tensor.shape[axis])
    try:
        heads = order[-values * size :]  # those of in_proj_qkv follow its queries and keys
        grid = (keys, values // keys) if to_gguf else (values // keys, keys)
        heads[:] = heads.reshape(*grid, size).swapaxes(0, 1).flatten()
    except (TypeError, ValueError, ZeroDivisionError):
        raise ModelError(f"{module} does not have the heads that the config names") from None
    return pair._replace(**{half: _permuted(tensor, order, axis)})  # type: ignore[arg-type]


def _permuted(tensor: Tensor, order: Integers, axis: int) -> Tensor:
    rows = np.ascontiguousarray(tensor.floats().take(order, axis)).view(np.uint8)
    return Tensor(tensor.name, "F32", tensor.shape, lambda start, stop: rows[start:stop])
