"""A built optimizer's variables, and their values for each weight whatever the packing."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from adam_hp_tf._backend import backend, ops
from adam_hp_tf._packing import Pack
from adam_hp_tf._plan import Plan, State, dtype_of

MOMENTS = ("m", "v", "carry")
SHORTEST_ROW = 8  # elements; below this, looking a row up costs more than reading its zeros
type Arrays = dict[tuple[str, int], np.ndarray]  # by kind of slot and index of the weight


def working_dtype(dtype: str) -> str:
    """Half precision holds neither g² nor a slow average."""
    return "float64" if dtype == "float64" else "float32"


@dataclasses.dataclass(eq=False)
class Slots:
    state: State
    packs: tuple[Pack, ...]
    overwritten: frozenset[int]
    decayed: frozenset[int]
    updaters: dict[tuple[Plan, bool | str], Callable[..., None]] = dataclasses.field(
        default_factory=dict
    )

    @functools.cached_property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(working_dtype(dtype_of(x)) for x in self.state.weights.values())

    @functools.cached_property
    def index_by_id(self) -> dict[int, int]:
        return {id(x): i for i, x in self.state.weights.items()}

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(x.shape) for x in self.state.weights.values()]

    @functools.cached_property
    def is_on_cpu(self) -> bool:
        return backend.xla_runs_on_cpu(self.state.last_eta)

    @functools.cached_property
    def tables(self) -> frozenset[int]:
        """The variables whose sparse gradients cost less as rows than made dense."""
        if self.state.accumulators or not self.is_on_cpu:
            return frozenset()
        large = (pack for pack in self.packs if pack.is_large)
        return frozenset(p.members[0] for p in large if math.prod(p.shape[1:]) >= SHORTEST_ROW)

    def can_compile(self) -> bool:
        """Whether XLA serves this device and every constraint, which may be any Python."""
        trials = [(x.constraint, x) for x in self.state.weights.values() if x.constraint]
        trials.append((ops.negative, self.state.last_eta))
        return all(backend.can_compile(function, x) for function, x in trials)

    def kinds(self) -> set[str]:
        return {kind for kind, _, _ in self._stores()}

    def read(self) -> Arrays:
        """An accumulator that its update has used reads as zero, as the next call will take it."""
        spent = None if ops.convert_to_numpy(self.state.micro_batches) else "accumulator"
        return {
            (kind, index): np.zeros_like(part) if kind == spent else part
            for kind, pack, variable in self._stores()
            for index, part in pack.split(ops.convert_to_numpy(variable), np).items()
        }

    def write(self, arrays: Mapping[tuple[str, int], np.ndarray]) -> None:
        """Assigns every slot. What `arrays` lacks starts from zero."""
        for kind, pack, variable in self._stores():
            parts = [
                arrays[kind, i] if (kind, i) in arrays else np.zeros(shape, pack.dtype)
                for i, shape in zip(pack.members, pack.shapes, strict=True)
            ]
            backend.assign_everywhere(variable, pack.join(parts, np))

    def _stores(self) -> list[tuple[str, Pack, Any]]:
        state = self.state
        stores = [
            (kind, pack, variable)
            for pack, moments in zip(self.packs, state.moments, strict=True)
            for kind, variable in zip(MOMENTS, moments, strict=False)
        ]
        for kind, slots in [("average", state.averages), ("accumulator", state.accumulators)]:
            stores += [(kind, Pack((i,), (tuple(x.shape),), x.dtype), x) for i, x in slots.items()]
        return stores
