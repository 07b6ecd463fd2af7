"""The ops in plain NumPy: slow, and the definition that the other back ends are tested against.

Each row is computed on its own, so that its bits do not depend on the batch here either.
"""

from tokenmill.backends.reference.encoder import ReferenceEncoder
from tokenmill.backends.reference.rounding import through_int8
from tokenmill.backends.reference.runner import ReferenceRunner, scores

__all__ = ["ReferenceEncoder", "ReferenceRunner", "scores", "through_int8"]
