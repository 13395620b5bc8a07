"""The PyTorch backend, which has no XLA: the same steps run one operation at a time."""

from collections.abc import Callable
from typing import Any

import torch
from keras import Model, Variable, ops, tree

from adam_hp_tf._backend.interface import Backend, Context, Function

BLOCK = 2**19  # elements; a CPU gets a much larger temporary from the system, a page at a time


class Torch(Backend):
    native = torch

    def to_dense(self, x: Any, dtype: str) -> torch.Tensor:
        x = x.value if isinstance(x, Variable) else x
        return (x if isinstance(x, torch.Tensor) else ops.convert_to_tensor(x, dtype)).to_dense()

    def can_compile(self, function: Function, x: Variable) -> bool:
        return False

    def gradient(self, function: Function, weights: list[Any]) -> tuple[list[Any], Any]:
        with torch.enable_grad():
            loss, extra = function(weights)
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return [g.to_dense() for g in gradients], tree.map_structure(torch.detach, extra)

    def is_chief(self, model: Model) -> bool:
        return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0

    def is_sharded(self, variable: Variable) -> bool:
        return hasattr(variable.value.data, "placements")

    def elementwise(self, function: Function, constants: Any, *tensors: torch.Tensor) -> Any:
        first = tensors[0]
        if first.numel() <= 4 * BLOCK or not first.is_cpu or hasattr(first, "placements"):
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

    def squared_norm(self, x: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(x) ** 2  # with no temporary

    def in_place(self, step: Function, variables: Any, jit: bool) -> Callable[..., None]:
        return torch.no_grad()(super().in_place(step, variables, jit))

    def private_randomness(self) -> Context:
        return torch.random.fork_rng()


backend = Torch()
