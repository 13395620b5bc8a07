import functools
from pathlib import Path

import keras
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
BACKEND = keras.backend.backend()


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"for {' and '.join(backends)}")


@functools.cache  # the collective operations of two strategies in one process would collide
def mirrored():
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def value(x):
    return np.array(keras.ops.convert_to_numpy(x), "float64")


def apply(optimizer, gradients, variables):
    tensors = [
        None if g is None else keras.ops.convert_to_tensor(g, x.dtype)
        for g, x in zip(gradients, variables, strict=True)
    ]
    optimizer.apply(tensors, variables)


def assert_all_close(actual, expected, rtol=1e-5, atol=1e-6):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(value(a), np.float64(e), rtol=rtol, atol=atol, equal_nan=False)


def assert_same_bits(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        assert value(a).tobytes() == value(e).tobytes()


def regression(rows=32):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 3)).astype("float32")
    return x, (x @ [[1], [-2], [3]] + rng.normal(size=(rows, 1))).astype("float32")


def mlp(optimizer=None, **compile_options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(4, "tanh", name="hidden"),
            keras.layers.Dense(1, name="out"),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, epochs=1, **options):
    """Four batches an epoch, always in the same order."""
    model.fit(*regression(), batch_size=8, epochs=epochs, shuffle=False, verbose=0, **options)
    return model


def linear(optimizer, **compile_options):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="line")
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer, "mse", **compile_options)
    return model


def linear_gradient(w, x, y):
    """Of the mean squared error of `linear`."""
    return 2 * x.T @ (x @ np.float64(w) - y) / len(x)
