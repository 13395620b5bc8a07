"""The layout of the moments in memory.

XLA's cost for a small tensor is per loop, not per element. So small variables
share a flat m and a flat v, and each large variable has its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adam_hp_tf._backend import ops
from adam_hp_tf.rule import Tensor

LARGEST_PACKED = 16_384  # elements; above this, the copy costs more than the loops
LARGEST_PACK = 30_000  # elements; above this, whole steps of small models slow down on JAX
MOST_MEMBERS = 128  # XLA's compile time grows faster than a concatenation's length
FEWEST_REPEATS = 16  # of shapes in a pack; with fewer, a lookup saves too little for its cost


@dataclasses.dataclass(frozen=True)
class Pack:
    """Variables whose moments share a tensor. `members` are their indices."""

    members: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: str

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def bounds(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(self.sizes, initial=0)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0] if len(self.members) == 1 else (sum(self.sizes),)

    @property
    def is_large(self) -> bool:
        return self.sizes[0] > LARGEST_PACKED

    def join(self, parts: Sequence[Tensor], library: Any = ops) -> Tensor:
        """One tensor from one for each member. `library` is `keras.ops` or NumPy."""
        if len(self.members) == 1:
            return parts[0]
        return library.concatenate([library.reshape(part, (-1,)) for part in parts])

    def split(self, whole: Tensor, library: Any = ops) -> dict[int, Tensor]:
        """Each member's part of a joined tensor, by index."""
        if len(self.members) == 1:
            return {self.members[0]: whole}
        return self._by_index([whole[start:stop] for start, stop in self.bounds], library)

    def split_by_rows(self, whole: Tensor) -> dict[int, Tensor]:
        """As `split`, in less of the memory and time of XLA's CPU compiler.

        It makes a kernel for each slice, but one for all lookups of the same shape.
        """
        if len(self.shapes) - len(set(self.shapes)) < FEWEST_REPEATS:
            return self.split(whole)
        width = math.gcd(*self.sizes) or 1
        rows = ops.reshape(whole, (-1, width))
        spans = [np.arange(a // width, b // width, dtype="int32") for a, b in self.bounds]
        return self._by_index([ops.take(rows, span, axis=0) for span in spans], ops)

    def _by_index(self, parts: list[Tensor], library: Any) -> dict[int, Tensor]:
        shaped = map(library.reshape, parts, self.shapes, strict=True)
        return dict(zip(self.members, shaped, strict=True))


def arrange(
    shapes: Mapping[int, tuple[int, ...]], dtypes: Sequence[str], sharded: set[int]
) -> list[Pack]:
    """Gives each variable in `shapes` its pack. A sharded one stays alone."""
    sizes = {index: math.prod(shape) for index, shape in shapes.items()}
    alone: list[list[int]] = []
    shared: dict[str, list[list[int]]] = {}
    for index, size in sizes.items():
        if index in sharded or size > LARGEST_PACKED:
            alone.append([index])
            continue
        groups = shared.setdefault(dtypes[index], [[]])
        filled = sum(sizes[i] for i in groups[-1])
        if len(groups[-1]) == MOST_MEMBERS or filled + size > LARGEST_PACK:
            groups.append([])
        groups[-1].append(index)
    groups = sum(shared.values(), alone)
    return [Pack(tuple(g), tuple(shapes[i] for i in g), dtypes[g[0]]) for g in groups]
