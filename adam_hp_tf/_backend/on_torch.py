"""The PyTorch backend, which has no XLA: the same steps run one operation at a time."""

from collections.abc import Callable
from typing import Any

import torch
from keras import Variable, ops, tree

from adam_hp_tf._backend.plain import unchanged
from adam_hp_tf._backend.single_replica import *  # noqa: F403

BLOCK = 2**19  # elements; a CPU gets a much larger temporary from the system, a page at a time

native = torch
private_randomness = torch.random.fork_rng
seldom_called = unchanged


def to_dense(x: Any, dtype: str) -> torch.Tensor:
    x = x.value if isinstance(x, Variable) else x
    return (x if isinstance(x, torch.Tensor) else ops.convert_to_tensor(x, dtype)).to_dense()


def is_sharded(variable: Any) -> bool:
    return _is_spread(variable.value.data)


def _is_spread(x: torch.Tensor) -> bool:
    return hasattr(x, "placements")


def xla_runs_on_cpu(variable: Any) -> bool:
    return False


def can_compile(function: Callable[..., Any], x: Any) -> bool:
    return False


def in_place(step: Callable[..., Any], variables: Any, jit: bool) -> Callable[..., None]:
    flat = tree.flatten(variables)

    @torch.no_grad()
    def update(*inputs: Any) -> None:
        old = tree.map_structure(lambda x: x.value, variables)
        new = step(old, *inputs)
        for variable, before, after in zip(flat, tree.flatten(old), tree.flatten(new), strict=True):
            if after is not before:
                variable.assign(after)

    return update


def traced(function: Callable[..., Any], jit: bool, eager: bool) -> Callable[..., Any]:
    return function


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def in_blocks(constants: Any, *tensors: torch.Tensor) -> Any:
        first = tensors[0]
        if first.numel() <= 4 * BLOCK or not first.is_cpu or _is_spread(first):
            return function(constants, *tensors)
        wholes: list[torch.Tensor] = []
        flat = [x.reshape(-1) for x in tensors]
        for start in range(0, first.numel(), BLOCK):
            block = slice(start, start + BLOCK)
            result = function(constants, *(x[block] for x in flat))
            parts = tree.flatten(result)
            wholes = wholes or [part.new_empty(first.shape) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole.view(-1)[block] = part
        return tree.pack_sequence_as(result, wholes)

    return in_blocks


def gradient(function: Callable[..., Any], weights: list[Any]) -> tuple[list[Any], Any]:
    with torch.enable_grad():
        loss, extra = function(weights)
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [g.to_dense() for g in gradients], tree.map_structure(torch.detach, extra)


def is_chief(model: Any) -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
