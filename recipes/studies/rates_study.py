"""The experiments behind `adam-hp-rates`. A row of a tensor is one seed's run."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from adam_hp_tf import AdamHP, theory

as_published = functools.partial(AdamHP, spike_guard=False)
ALGORITHMS = ("vanilla", "noise_adaptive")
ORACLES = ("none", "bounded", "affine", "coordinate")
DELTAS = (0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005)
DIMENSION, SMOOTHNESS, SIGMA0 = 10, 3.0, 3.0
START = np.linspace(1, 4, DIMENSION) * (-1.0) ** np.arange(DIMENSION)
SETTINGS: dict[str, Any] = {"c0": 1.0, "beta_1": 0.9, "epsilon_0": 1e-8}

# From ∇f and uniform noise of its shape.
type Oracle = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def objective(x: np.ndarray) -> float:
    """Non-convex, with a minimum of 0 and unbounded gradients."""
    return float(np.sum(x**2 / 2 + 2 * (1 - np.cos(x))))


def true_gradient(x: tf.Tensor) -> tf.Tensor:
    return x + 2 * tf.sin(x)


def affine_noise(sigma1: float) -> Oracle:
    """As much noise as (A3) allows, with a fair sign."""
    return lambda g, u: g + tf.where(u < 0.5, -1.0, 1.0) * tf.sqrt(SIGMA0**2 + (sigma1 * g) ** 2)


def one_coordinate(g: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
    return DIMENSION * g * tf.one_hot(tf.cast(u[..., 0] * DIMENSION, tf.int32), DIMENSION)


def every_oracle(g: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
    """The first axis runs over `ORACLES`."""
    oracles = [lambda g, u: g, affine_noise(0), affine_noise(1), one_coordinate]
    return tf.stack([oracle(g[i], u[i]) for i, oracle in enumerate(oracles)])


def descend(
    optimizer: keras.optimizers.Optimizer,
    start: np.ndarray,
    steps: int,
    oracle: Oracle,
    gradient: Callable[[tf.Tensor], tf.Tensor] = true_gradient,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the maximum of ‖∇f(x_s)‖² in each run. The last axis holds a run's x."""
    x = keras.Variable(start, dtype="float32")
    optimizer.build([x])

    def update(s: tf.Tensor, total: tf.Tensor, most: tf.Tensor) -> tuple[tf.Tensor, ...]:
        g = gradient(tf.convert_to_tensor(x))
        optimizer.apply([oracle(g, tf.random.stateless_uniform(g.shape, [steps, s]))], [x])
        norm_sq = tf.cast(tf.reduce_sum(g * g, axis=-1), tf.float64)
        return s + 1, total + norm_sq, tf.maximum(most, norm_sq)

    @tf.function(jit_compile=True, autograph=False)
    def run() -> Any:
        zeros = tf.zeros(start.shape[:-1], tf.float64)
        return tf.while_loop(lambda s, *_: s < steps, update, (0, zeros, zeros))

    _, total, most = run()
    return total.numpy() / steps, most.numpy()


def rates(horizons: list[int], seeds: int) -> dict[str, Any]:
    """The 95% quantile of the mean of ‖∇f‖² at each horizon, its slope, and the largest ‖∇f‖²."""
    found: dict[str, Any] = {"quantiles": {}, "slopes": {}, "max_gradient_sq": {}}
    start = np.tile(START, (len(ORACLES), seeds, 1))
    for variant in ALGORITHMS:
        runs = [
            descend(as_published(T, variant=variant, **SETTINGS), start, T, every_oracle)
            for T in horizons
        ]
        means, maxima = np.transpose(runs, (1, 2, 0, 3))  # oracle, horizon, seed
        quantiles = np.quantile(means, 0.95, axis=-1)
        slopes = np.polyfit(np.log(horizons), np.log(quantiles).T, 1)[0]
        for name, values in zip(found, [quantiles, slopes, maxima.max(axis=-1)], strict=True):
            found[name][variant] = dict(zip(ORACLES, values.tolist(), strict=True))
    return found


def initial_gradient_sq() -> float:
    return float(np.sum(true_gradient(START) ** 2))


def bounds_under_affine_noise(horizons: list[int]) -> dict[str, list[float]]:
    noise = SIGMA0, SIGMA0 * math.sqrt(DIMENSION), 1.0
    problem = theory.Problem(DIMENSION, SMOOTHNESS, objective(START), initial_gradient_sq(), *noise)
    bounds = [vars(theory.bounds(problem, horizon=T, delta=0.05, **SETTINGS)) for T in horizons]
    return {name: [each[name] for each in bounds] for name in bounds[0]}


def confidence(seeds: int, horizon: int = 1000) -> dict[str, Any]:
    """The 1 − δ quantiles under affine noise. Small δ needs many seeds."""
    found: dict[str, Any] = {"horizon": horizon, "deltas": DELTAS}
    for variant in ALGORITHMS:
        optimizer = as_published(horizon, variant=variant, **SETTINGS)
        means, _ = descend(optimizer, np.tile(START, (40 * seeds, 1)), horizon, affine_noise(1))
        found[variant] = np.quantile(means, 1 - np.array(DELTAS)).tolist()
    return found


def small_beta_2(horizons: list[int], seeds: int) -> dict[str, list[float]]:
    """On x²/2, with noise that is rarely large: a short memory damps just those gradients."""

    def mean_sq(T: int, beta_2: float | None) -> float:
        optimizer = as_published(T, beta_1=0, beta_2=beta_2, learning_rate=T**-0.5)
        means, _ = descend(
            optimizer,
            np.ones((seeds, 1)),
            T,
            lambda g, u: g + tf.where(u < 1 / 11, 10.0, -1.0),
            tf.identity,
        )
        return float(means.mean())

    return {
        "0.1": [mean_sq(T, 0.1) for T in horizons],
        "1 - 1/T": [mean_sq(T, None) for T in horizons],
    }


def plain_adam_wins(horizons: list[int], seeds: int) -> dict[str, list[float]]:
    """From the minimum, where a step can only do harm, so that the shorter step wins."""

    def mean_sq(optimizer: keras.optimizers.Optimizer, T: int) -> float:
        return float(descend(optimizer, np.zeros((seeds, DIMENSION)), T, affine_noise(0))[0].mean())

    return {
        "adam": [mean_sq(keras.optimizers.Adam(), T) for T in horizons],
        "vanilla": [mean_sq(as_published(T, **SETTINGS), T) for T in horizons],
    }
