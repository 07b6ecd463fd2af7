"""The formulas that one launch of `kernels.formula` can compute, and so may be fused."""

from typing import NamedTuple

from tokenmill.graph.ops import Term


class FormulaChain(NamedTuple):
    """What `formula.evaluate` computes: an input, perhaps picked and normalized, and then steps."""

    source: int
    picks: bool = False
    norm: tuple[float | None, bool, float, int] = (None, False, 0.0, 0)
    steps: tuple[tuple[Term, Term | None], ...] = ()
    """Each with its second operand, which is in memory."""
    tiled: int = 0
    stretch: int = 1
    gather: bytes = b""


def chain_of(term: Term) -> FormulaChain | None:
    """None if the term is not a chain."""
    if term.operation == "input":
        return FormulaChain(term.constants[0])
    first, other, *_ = *term.terms, None
    if other and not _in_memory(other) and term.operation != "substitute":
        first, other = other, first  # a sum or a product
    if not (chain := chain_of(first)) or (other and not _in_memory(other)):
        return None
    plain = chain.norm[0] is None and not chain.steps
    if term.operation == "pick":
        return chain._replace(picks=True) if plain and not chain.picks else None
    if term.operation in ("tile", "stretch", "gather"):
        spread = {"tiled" if term.operation == "tile" else term.operation: term.constants[0]}
        return chain._replace(**spread) if first.operation == "input" else None
    if term.operation == "normalize":
        return chain._replace(norm=term.constants) if plain else None
    if term.operation == "repeat":
        return None
    return chain._replace(steps=(*chain.steps, (term, other)))


def _in_memory(term: Term) -> bool:
    leaf = term.terms[0] if term.operation == "repeat" else term
    return not leaf.terms
