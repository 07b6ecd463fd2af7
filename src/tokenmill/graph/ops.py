"""The ops that a graph is made of, and the descriptions of layers that they carry."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tokenmill.graph.tensor import Floats, Integers, Tensor

Activation = Literal[
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    "relu2",
    "sigmoid",
    "tanh",
    "softplus",
    "exp",
    "signed_sqrt",
]
"""relu2 is the square of relu. The last is sign(x) * sqrt(max(|x|, 1e-6))."""

AXES = 3
"""A position has at most this many: time, height and width."""

MAX_TOP_K = 128

Kind = Literal["page", "window_page", "state"]
"""The kinds of slot in a cache: a page of tokens, one for layers with a sliding window, or one
sequence's recurrent state. A slot holds every layer of its kind."""


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE. It turns elements i and i + len(frequencies) of each head as one pair."""

    frequencies: Floats
    gain: float = 1.0
    axes: tuple[int, ...] = ()
    """For each frequency, the axis of the position that it follows. If empty, the first."""

    def table(self, positions: Sequence[int]) -> Floats:
        """For each position, the cosines and then the sines."""
        # Models are trained on angles that were rounded to float32.
        angles = np.outer(np.array(positions, np.float32), self.frequencies).astype(np.float64)
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.gain, np.float32)

    def turns(self, steps: Sequence[int]) -> Floats:
        """As `table`, for keys that are rotated already, and move by so many positions."""
        angles = np.outer(np.array(steps, np.float64), self.frequencies)
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]), np.float32)

    def rotary(self, context: int) -> "Rotary":
        """As a `Rope`, it has the same frequencies for any context."""
        return self


class Rope(Protocol):
    """RoPE whose frequencies may depend on the context, which is chosen after a model is traced."""

    def rotary(self, context: int) -> Rotary: ...


@dataclass(frozen=True, eq=False)
class Bias:
    """Added to attention's scaled scores, by the key's place less the query's."""

    values: Floats
    """(heads, 2 * reach + 1), for distances from -reach to reach. The ends serve those beyond."""

    @property
    def reach(self) -> int:
        return int(self.values.shape[1]) // 2


class Unfolding(NamedTuple):
    """Row i of the result is `size` rows side by side, from row i * stride - padding on."""

    size: int
    stride: int
    padding: int = 0
    """Rows of zeros at each end of the input."""

    def count(self, rows: int) -> int:
        return max((rows + 2 * self.padding - self.size) // self.stride + 1, 0)


class Attention(NamedTuple):
    """A layer's cache of keys and values, and how queries read it."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    """A query sees this many positions, its own included; 0 for all that came before."""
    latent: int = 0
    """For latent attention, the size of the one value that all heads share. It is also the second
    part of the key, so a query has so many elements after the `head_size` that RoPE may turn."""

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def kind(self) -> Kind:
        return "window_page" if self.window else "page"

    @property
    def shape(self) -> tuple[int, ...]:
        return 1 if self.latent else 2, self.kv_heads, self.head_size + self.latent


class Convolution(NamedTuple):
    """A layer's recurrent state: the last `taps - 1` inputs of each channel."""

    layer: int
    channels: int
    taps: int
    part: str = ""
    """Tells a layer's convolutions apart, if it has several."""

    @property
    def kind(self) -> Kind:
        return "state"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.taps - 1, self.channels


class DeltaRule(NamedTuple):
    """A layer's recurrent state: for each value head, a matrix of key_size x value_size."""

    layer: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled: bool = False
    """Value head h uses key head h % key_heads, and not h // (value_heads // key_heads)."""

    @property
    def kind(self) -> Kind:
        return "state"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_size, self.value_size


@dataclass(frozen=True)
class Indexer:
    """A layer's cache of one key for each block of tokens, and how queries choose among them."""

    layer: int
    heads: int
    head_size: int
    turned: int
    """The elements of a head that RoPE turns."""
    block: int
    """The tokens in a block."""
    budget: int
    """The blocks that a query chooses."""

    @property
    def kind(self) -> Kind:
        return "page"

    @property
    def shape(self) -> tuple[int, ...]:
        """A key, and RoPE's angles. A device need keep them only once for each block."""
        return (self.head_size + self.turned,)


@dataclass(frozen=True)
class Ngrams:
    """A layer's recurrent state, its last few tokens, and how n-grams of those are hashed.

    The hash of n tokens is the XOR of each token times its multiplier, from the newest. The heads
    are divided evenly among the lengths, from 2 up. A head's row is offset + hash % size.
    """

    layer: int
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    boundary: int
    """No n-gram reaches back past this token. It also stands in for the tokens that are missing."""

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def kind(self) -> Kind:
        return "state"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.longest - 1,)


class StateSpace(NamedTuple):
    """A Mamba-2 layer's recurrent state: for each head, a matrix of state_size x head_size."""

    layer: int
    heads: int
    groups: int
    """Each group is a run of heads that share their B and C."""
    head_size: int
    state_size: int

    @property
    def kind(self) -> Kind:
        return "state"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.state_size, self.head_size


Cache = Attention | Convolution | DeltaRule | StateSpace | Indexer | Ngrams
"""What a layer keeps between steps: floats of its `shape`, for each token if its `kind` is a page,
and else for each sequence."""


def storage_of(layer: Cache) -> Cache:
    """Equal for layers that share a cache. They may read it with different numbers of heads."""
    return layer._replace(heads=layer.kv_heads) if isinstance(layer, Attention) else layer


class Routing(NamedTuple):
    """How a token chooses experts by their scores, and weighs them.

    An expert's weight is the softmax or the sigmoid of its score, times its gain and `scale`.
    """

    top_k: int
    among_chosen: bool = True
    """The softmaxes or sigmoids of the chosen experts are divided by their sum."""
    gains: Tensor | None = None
    scale: float = 1.0
    sigmoid: bool = False
    """The fields below are for sigmoids only."""
    bias: Tensor | None = None
    """Added to the sigmoids to choose experts, but not to weigh them."""
    groups: int = 1
    top_groups: int = 1
    """Experts lie in `groups` equal runs, and are chosen from only so many of those: the ones
    whose two best experts have the highest sum."""
    eps: float = 1e-20
    """Added to the sum that the sigmoids are divided by."""

    def factors(self, experts: int) -> Floats:
        """Each expert's gain, times the scale."""
        gains = self.gains.floats()[0] if self.gains else np.ones(experts, np.float32)
        return gains * np.float32(self.scale)


class Term(NamedTuple):
    """An element-wise expression.

    | operation                | terms       | constants                                       |
    |--------------------------|-------------|-------------------------------------------------|
    | input                    |             | the index among the node's inputs               |
    | number, vector           |             | a float; a Tensor that repeats along the row    |
    | add, multiply            | x, y        |                                                 |
    | an `Activation`          | x           |                                                 |
    | clamp                    | x           | low, high                                       |
    | normalize                | x           | epsilon, whether centered, the least mean       |
    |                          |             | square to divide by, columns in each norm       |
    | repeat                   | one column  |                                                 |
    | tile                     | x           | its width, after which it starts again          |
    | stretch                  | x           | how many columns each of its own fills          |
    | gather                   | x           | the column of x for each column, as int32 bytes |
    | pick                     | x, on the parent of the result's `RowSet` |                   |
    | substitute               | x, and the rows that replace it where entries bring any |     |
    """

    operation: str
    terms: tuple["Term", ...] = ()
    constants: tuple[Any, ...] = ()

    @staticmethod
    def input(index: int) -> "Term":
        return Term("input", constants=(index,))

    def walk(self) -> Iterator["Term"]:
        yield self
        for term in self.terms:
            yield from term.walk()


# The ops. `Ops` in trace.py says what each computes.


@dataclass(frozen=True)
class Placeholder:
    """Rows that the runner writes: an input of the graph, or a function of their positions."""

    of_positions: Callable[[Integers], Floats] | None = None


@dataclass(frozen=True)
class Embed:
    table: Tensor
    by: Literal["token", "type", "position"]


@dataclass(frozen=True)
class EmbedNgrams:
    shards: tuple[Tensor, ...]
    layer: Ngrams


@dataclass(frozen=True)
class Columns:
    """A view of its input, which needs no kernel."""

    start: int
    stop: int


@dataclass(frozen=True)
class Formula:
    term: Term
    encoding: Hashable = None
    """If set, the result is stored as a device's matmul reads it, such as in 8 bits."""


PICK = Formula(Term("pick", (Term.input(0),)))


@dataclass(frozen=True)
class MatMul:
    """Has an output for each layer. A second input, if there is one, is added to the output."""

    layers: tuple[Linear, ...]


@dataclass(frozen=True)
class ChooseExperts:
    """Sorts the rows by expert, from their scores. Its output has no columns, and only stands for
    the choices that `CombineExperts` needs. With sigmoid routing, its input is the sigmoids."""

    routing: Routing


@dataclass(frozen=True)
class CombineExperts:
    """Takes the experts' outputs, and the choices."""


@dataclass(frozen=True)
class SplitHeads:
    """Its output has a row for each head of each row."""


@dataclass(frozen=True)
class JoinHeads:
    """Takes the parts of each head."""


@dataclass(frozen=True)
class CacheKeys:
    """Takes keys and values, and has no output."""

    layer: Attention
    rope: Rope | None = field(repr=False)


@dataclass(frozen=True)
class Attend:
    """Takes queries. With `cross`, they see an encoder's output and not their own sequence."""

    layer: Attention
    rope: Rope | None = field(default=None, repr=False)
    sinks: Tensor | None = None
    bias: Bias | None = field(default=None, repr=False)
    cross: bool = False
    bidirectional: bool = field(default=False, repr=False)
    """The step has one entry, whose queries see all its keys, the later ones too."""
    profiles: Tensor | None = None
    """If set, it also takes each head's mixture of these biases, and its sink."""

    def biases(self) -> Bias | None:
        """A row for each head, or else for each of the `profiles`."""
        if self.profiles is None:
            return self.bias
        rising = self.profiles.floats()[:, ::-1]
        return Bias(np.pad(rising, [(0, 0), (1, rising.shape[1])]))


@dataclass(frozen=True)
class CacheBlocks:
    """Takes an indexer's keys, and has no output."""

    layer: Indexer
    rope: Rope = field(repr=False)


@dataclass(frozen=True)
class AttendSparsely:
    """Takes attention's queries, and the indexer's."""

    layer: Attention
    indexer: Indexer
    rope: Rope = field(repr=False)


@dataclass(frozen=True)
class AttendAll:
    """Takes queries, keys and values."""

    layer: Attention
    rope: Rope | None = field(repr=False)
    bias: Bias | None = field(repr=False)


@dataclass(frozen=True)
class Convolve:
    layer: Convolution
    weight: Tensor


@dataclass(frozen=True)
class ApplyDeltaRule:
    """Takes q, k, v, decay and beta."""

    layer: DeltaRule


@dataclass(frozen=True)
class SelectiveScan:
    """Takes x, B, C, step and decay."""

    layer: StateSpace


@dataclass(frozen=True)
class Unfold:
    how: Unfolding


@dataclass(frozen=True)
class TopK:
    """Reduces logits to what sampling needs. A row of its output has MAX_TOP_K token ids as int32
    bits, then their logits, and then the mass of `Scores`."""


TOP_K_WIDTH = 2 * MAX_TOP_K + 1


@dataclass(frozen=True)
class DeviceCopy:
    """Brings its input from another device. The runner does that itself."""


Op = (
    Placeholder
    | Embed
    | EmbedNgrams
    | Columns
    | Formula
    | MatMul
    | ChooseExperts
    | CombineExperts
    | SplitHeads
    | JoinHeads
    | CacheKeys
    | Attend
    | CacheBlocks
    | AttendSparsely
    | AttendAll
    | Convolve
    | ApplyDeltaRule
    | SelectiveScan
    | Unfold
    | TopK
    | DeviceCopy
)
