"""Whisper: BART with its norms moved to the front, and two convolutions before its encoder."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.backends.encoder import Input
from tokenmill.backends.ops import Linear, Ops, Rows, Unfolding
from tokenmill.backends.tensor import Floats, Tensor
from tokenmill.models import layouts
from tokenmill.models.encoder import Stack
from tokenmill.models.encoder_families import Pair, bart_half
from tokenmill.models.family import Family
from tokenmill.models.source import Source

FRAMES_PER_ROW = 2
_TAPS = 3
_WIDEST_IN_FLOATS = 512


def _half(half: str, positions: str) -> Family:
    bart = bart_half(half)
    return replace(
        bart,
        defaults={**bart.defaults, "position_offset": 0, "num_mel_bins": 80},
        keys={**bart.keys, positions: "max_position_embeddings"},
        names={**bart.names, r"^proj_out": "lm_head"},
        derive=Family.derive,  # transformers reads `scale_embedding`, but does not apply it
        norms_after=False,
    )


WHISPER = Pair(_half("encoder", "max_source_positions"), _half("decoder", "max_target_positions"))


class SpeechEncoder:
    """From frames of a log-mel spectrogram to half as many rows."""

    vocab_size, type_count = 0, 1
    vocab_matrices: Sequence[Tensor] = ()

    def __init__(self, source: Source) -> None:
        weights, width = source.weights, source.width
        self.bins = source.config.size("num_mel_bins", most=256)
        self.output_rows = source.config.size("max_position_embeddings", most=1 << 15)
        self.context, self.input_width = FRAMES_PER_ROW * self.output_rows, _TAPS * self.bins
        self.first = weights.use(_convolution(source, "model.conv1", self.bins), exact=True)
        self.second = weights.use(_convolution(source, "model.conv2", width))
        self.positions = weights.table("model.embed_positions", self.output_rows, width, exact=True)
        self.stack = Stack(source)
        # In 8 bits, tiny and base choose other words now and then, and floats cost them little.
        self.delicate = width <= _WIDEST_IN_FLOATS
        self.matrices: Sequence[Tensor] = weights.matrices
        self.exact_matrices: Sequence[Tensor] = weights.exact

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = ops.activate(ops.linear(ops.inputs(self.input_width), self.first), "gelu")
        x = ops.unfold(x, Unfolding(_TAPS, FRAMES_PER_ROW, 1))
        x = ops.activate(ops.linear(x, self.second), "gelu")
        x = ops.add(x, ops.embed_positions(self.positions, x))
        return self.stack(ops, x)


def speech_input(mel: Floats, frames: int) -> Input:
    """The first `frames` of a window, each between its neighbours. Zeros are all around it."""
    padded = np.zeros((frames + 2, mel.shape[1]), np.float32)
    padded[1 : len(mel) + 1] = mel[: frames + 1]
    return Input(values=np.hstack([padded[tap : tap + frames] for tap in range(_TAPS)]))


def _convolution(source: Source, at: str, channels: int) -> Linear:
    """As a linear layer over rows that lie side by side."""
    width = source.width
    kernel = layouts.derived(
        source.weights.take(f"{at}.weight", width, channels, _TAPS),
        lambda values: values.reshape(width, channels, _TAPS).swapaxes(1, 2),
        (width, _TAPS * channels),
    )
    return Linear(kernel, source.weights.take(f"{at}.bias", width))
