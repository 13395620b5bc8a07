"""Adam with β₂ = 1 − 1/T for Keras, and a monitor of its convergence."""

from adam_hp_tf.optimizer import AdamHP

__all__ = ["AdamHP"]
__version__ = "0.1.0"
