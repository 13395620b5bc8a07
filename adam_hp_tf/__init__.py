"""Adam with β₂ = 1 − 1/T for Keras, and a monitor of its convergence."""

from typing import TYPE_CHECKING, Any

from adam_hp_tf.optimizer import AdamHP

if TYPE_CHECKING:
    from adam_hp_tf.monitor.callback import ConvergenceMonitor

__all__ = ["AdamHP", "ConvergenceMonitor"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # The monitor brings in TensorBoard, which those who only train should not wait for.
    if name == "ConvergenceMonitor":
        from adam_hp_tf.monitor.callback import ConvergenceMonitor

        return ConvergenceMonitor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
