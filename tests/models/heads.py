"""Tiny random models with their draft heads, and what transformers computes for those."""

import json
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.models import families
from tests.models.families import FULL, SLIDING

_QWEN = {
    "mtp_block": "mtp.layers.0",
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
    "hyper_connection_mixer": "mtp.hyper_connection_mixer",
}
_DEEPSEEK = {
    "mtp_block": "model.layers.{}",
    "post_norm": "model.layers.{}.shared_head.norm",
    **{name: f"model.layers.{{}}.{name}" for name in ("eh_proj", "enorm", "hnorm")},
}
_NEMOTRON = {
    **{name: f"mtp.layers.0.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    "mtp_block": "mtp.layers.0",
    "experts": "mtp.layers.1",
    "post_norm": "mtp.layers.1.final_layernorm",
}
# For each family, its checkpoints' names for the parts of transformers' MtpLayer.
MULTI_TOKEN = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp"), _QWEN),
    **dict.fromkeys(("qwen3", "deepseek_v3", "glm4_moe_lite"), _DEEPSEEK),
    "nemotron_h": _NEMOTRON,
}
ASSISTED = ("gemma4", "gemma4_moe")
FAMILIES = (*MULTI_TOKEN, *ASSISTED)


class MultiToken:
    def __init__(self, family, **overrides):
        from transformers.modeling_layers import MtpModel

        self.model = families.model(family, **overrides).eval()
        config = self.model.config
        self._has_streams = family.startswith("qwen4")
        config.num_mtp_layers = config.num_nextn_predict_layers = 1
        config.mtp_layer_types = ["indexed_attention" if self._has_streams else FULL]
        if family == "nemotron_h":
            config.rms_norm_eps = config.layer_norm_epsilon
        config.mtp_mlp_layer_types = ["sparse"]
        self.head, self._names = MtpModel(self.model, 1).eval(), MULTI_TOKEN[family]
        if family == "nemotron_h":  # transformers has its blocks, but gives a head only one.
            layer, block = self.head.layers[0], type(self.model.get_decoder().layers[0])
            layer.mtp_block = block(config, config.layers_block_type.index(FULL))
            layer.experts = block(config, config.layers_block_type.index("moe"))
            layer.mtp_block.register_forward_hook(lambda _, inputs, x: layer.experts(x))
        _randomize(self.head.layers, config)

    def save(self, path):
        from safetensors.torch import load, save_file

        self.model.save_pretrained(path)
        tensors = load((path / "model.safetensors").read_bytes())  # Windows locks a mapped file.
        for name, values in self.head.layers[0].state_dict().items():
            part, rest = name.split(".", 1)
            at = self._names[part].format(self.model.config.num_hidden_layers)
            tensors |= _as_published(f"{at}.{rest}", values)
        save_file(tensors, path / "model.safetensors", {"format": "pt"})

    def logits(self, tokens, draft, lost=()):
        """For the token after `draft`. The positions in `lost` lack the state before them."""
        import torch

        decoder = self.model.get_decoder()
        with torch.no_grad(), _inputs_of(self._last_mixers()) as streams:
            hidden = decoder(torch.tensor([tokens[:-1]])).last_hidden_state
            hidden = streams[-1] if streams else hidden
            hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
            hidden[:, list(lost)] = 0
            for count in range(len(draft) + 1):
                ids = torch.tensor([tokens + draft[:count]])
                positions = torch.arange(ids.shape[1])[None]
                last = self.head.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
                hidden = torch.cat([hidden, streams[-1][:, -1:] if streams else last], 1)
            return self.head.shared_head(last)[0, 0].numpy()

    def _last_mixers(self):
        """Qwen4's head goes on from the streams that these are given."""
        owners = self.model.get_decoder(), self.head.layers[0]
        return [owner.hyper_connection_mixer for owner in owners if self._has_streams]


class Assisted:
    def __init__(self, family, **overrides):
        import transformers

        self.model = families.model(family, **overrides).eval()
        narrow = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,  # fewer than the model has, as in E2B
            "layer_types": [SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 3,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
            "enable_moe_block": False,
            "final_logit_softcapping": None,
        }
        text = families.given(family, **overrides | narrow)
        config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)
        self.head = transformers.Gemma4AssistantForCausalLM(config).eval()
        _randomize(self.head, self.model.config)

    def save(self, path):
        self.model.save_pretrained(path)
        families.save(self.head, Path(f"{path}-assistant"))

    def logits(self, tokens, draft):
        import torch

        with torch.no_grad():
            out = self.model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
            hidden, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states)
            # While it decodes, the model hands over one window of keys.
            window = self.model.config.sliding_window
            shared[SLIDING] = tuple(each[:, :, -window:] for each in shared[SLIDING])
            for token in tokens[-1:] + draft:
                embedded = self.model.get_input_embeddings()(torch.tensor([[token]]))
                out = self.head(
                    inputs_embeds=torch.cat([embedded, hidden], -1),
                    position_ids=torch.tensor([[len(tokens) - 1]]),
                    shared_kv_states=shared,
                )
                hidden = out.last_hidden_state
            return out.logits[0, 0].numpy()


def pair(family, **overrides):
    return (Assisted if family in ASSISTED else MultiToken)(family, **overrides)


def write_folder(path, family, **overrides):
    """Returns the model with its head, as transformers runs them."""
    both = pair(family, **overrides)
    families.save(both.model, path)
    both.save(path)
    return both


def write_gguf(folder, path, *, model=True, head=True):
    """A Qwen3 folder as GGUF: the model, its head, or both."""
    from safetensors.numpy import load_file

    from benchmarks import to_gguf

    config = json.loads((folder / "config.json").read_bytes())
    layers = config["num_hidden_layers"]
    own = load_file(folder / "model.safetensors")
    renamed = {}
    for name in [name for name in own if re.search(r"\.(e|h|shared_head\.)norm|eh_proj", name)]:
        part = name.removeprefix(f"model.layers.{layers}.").replace("head.", "head_")
        renamed[f"blk.{layers}.nextn.{part}"] = own.pop(name)
    tensors = to_gguf.model_tensors(config | {"num_hidden_layers": layers + 1}, own) | renamed
    kept = {
        name: array
        for name, array in tensors.items()
        if not name.startswith("blk.") or (head if name.startswith(f"blk.{layers}.") else model)
    }
    metadata = to_gguf.model_metadata(config) | to_gguf.tokenizer_metadata(folder, 384)
    if head:
        metadata |= {"qwen3.block_count": layers + 1, "qwen3.nextn_predict_layers": 1}
    return to_gguf.write(path, metadata, kept, "F32")


@contextmanager
def _inputs_of(modules):
    seen = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: seen.append(x[0])))
        yield seen


def _randomize(module, config):
    import torch

    module.config = getattr(module, "config", config)
    with torch.no_grad():
        for values in module.parameters():
            if values.ndim > 1:
                values.normal_(std=config.initializer_range)
    families.randomize(module)


def _as_published(name, values):
    """transformers stacks the experts when it loads them."""
    if not (stacked := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)):
        return {name: values.clone()}
    parts = stacked[2].split("_")
    return {
        f"{stacked[1]}.{index}.{part}_proj.weight": rows.clone()
        for index, expert in enumerate(values)
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
    }
