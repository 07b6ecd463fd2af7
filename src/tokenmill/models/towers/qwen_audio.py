"""Qwen2-Audio's tower: Whisper's encoder, whose rows are averaged in pairs before the norm."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tokenmill.errors import RequestError
from tokenmill.graph import Ops, Rows
from tokenmill.graph.tensor import Tensor
from tokenmill.media import Markup
from tokenmill.media.mel import HOP, log_mel
from tokenmill.media.sounds import RATE, Samples
from tokenmill.models.config import Config
from tokenmill.models.towers.base import Layout, Tower, TowerRun, average_pool
from tokenmill.models.whisper import ENCODER, FRAMES_PER_ROW, speech_input
from tokenmill.runtime.encoder import Input

_FAMILY = replace(
    ENCODER,
    defaults={
        **ENCODER.defaults,
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 20,
        "num_mel_bins": 128,
        "max_position_embeddings": 1500,
    },
    names={
        r"^(model\.)?audio_tower": "encoder",
        r"^(model\.)?multi_modal_projector\.linear": "projection",
        **ENCODER.names,
    },
)


class QwenAudio(Tower[Samples]):
    markup = Markup("audio", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    tokens_per_second = RATE / (2 * FRAMES_PER_ROW * HOP)

    def __init__(self, config: Config, settings: Config, tensors: Mapping[str, Tensor]) -> None:
        own = {name: t for name, t in tensors.items() if "language_model" not in name}
        loader = _FAMILY.loader(config.section("audio_config"), own)
        super().__init__(loader.weights)
        self.encoder = _FAMILY.network(loader)
        self.context, self.input_width = self.encoder.context, self.encoder.input_width
        self.output_width = Config(config.section("text_config")).size("hidden_size", 4096)
        self.projection = loader.weights.linear("projection", self.output_width, loader.width)

    def forward(self, ops: Ops) -> Rows:
        x = average_pool(ops, self.encoder.before_norm(ops), 2)
        return ops.linear(self.encoder.norm(ops, x), self.projection)

    def lay_out(self, content: Samples, small: bool) -> Layout:
        """Audio that is longer than the encoder's window takes one segment after another."""
        segments = []
        for start in range(0, len(content), self.context * HOP):
            window = slice(start, start + self.context * HOP)
            rows = -(-len(content[window]) // (FRAMES_PER_ROW * HOP))
            if rows >= 2:
                segments.append(TowerRun(rows // 2, partial(self._input, window, rows)))
        if not segments:
            raise RequestError("the audio is too short to be heard")
        return Layout(segments)

    def _input(self, window: slice, rows: int, samples: Samples) -> Input:
        mel = log_mel(samples[window], self.encoder.bins, self.context)
        # The model masks the silence that fills a window, which is the same as leaving it out.
        return speech_input(mel, FRAMES_PER_ROW * rows)
