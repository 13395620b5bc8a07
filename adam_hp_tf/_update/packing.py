"""The layout of the moments in memory.

XLA's cost for a small tensor is per loop, not per element. So small variables
share a flat m and a flat v, and each large variable has its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from adam_hp_tf._backend import Tensor, Tensors, ops

LARGEST_PACKED = 16_384  # elements; above this, the copy costs more than the loops
LARGEST_PACK = 30_000  # elements; above this, whole steps of small models slow down on JAX
MOST_MEMBERS = 128  # XLA's compile time grows faster than a concatenation's length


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
    def is_large(self) -> bool:
        return self.sizes[0] > LARGEST_PACKED

    def join(self, by_index: Tensors, library: Any = ops) -> Tensor:
        """The members' tensors as one, with zeros for any missing. `library` may be NumPy."""
        parts = [
            by_index[i] if i in by_index else library.zeros(shape, self.dtype)
            for i, shape in zip(self.members, self.shapes, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        return library.concatenate([library.reshape(part, (-1,)) for part in parts])

    def split(self, whole: Tensor, library: Any = ops) -> Tensors:
        """Each member's part of a joined tensor, by index."""
        if len(self.members) == 1:
            return {self.members[0]: whole}
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        parts = map(library.reshape, [whole[a:b] for a, b in bounds], self.shapes, strict=True)
        return dict(zip(self.members, parts, strict=True))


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
