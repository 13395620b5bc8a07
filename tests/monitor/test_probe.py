"""The probe sees the loss that `fit` minimises, and changes nothing."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    assert_same_bits,
    fit,
    linear,
    mirrored,
    only_on,
    value,
)
from watching import Fixed, X, Y, approx, exact, truth

from adam_hp_tf import AdamHP, ConvergenceMonitor


def assert_sees_what_fit_minimises(make, folder, x, y, weights=None, data=None):
    """One step of plain SGD on the whole data reveals the gradient that `fit` uses."""
    model = make()
    before = [value(w) for w in model.trainable_weights]
    monitor = exact(folder, data or (x, y, weights), batch_size=None if data else 32)
    model.fit(
        x, y, sample_weight=weights, batch_size=32, shuffle=False, verbose=0, callbacks=[monitor]
    )
    moves = [value(w) - old for w, old in zip(model.trainable_weights, before, strict=True)]
    norm = np.sqrt(sum(np.sum(move**2) for move in moves))
    assert norm > 0
    assert monitor.history["gradient/norm"] == [(1, approx(norm))]


def test_f_with_several_inputs_and_outputs_weights_and_regularisers(tmp_path):
    def make():
        a, b = keras.Input((3,), name="a"), keras.Input((), dtype="int32", name="b")
        hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(a)
        hidden = layers.BatchNormalization()(hidden + layers.Embedding(5, 4)(b))
        model = keras.Model({"a": a, "b": b}, [layers.Dense(1)(hidden), layers.Dense(1)(hidden)])
        model.compile(keras.optimizers.SGD(1.0), ["mse", "mae"], loss_weights=[1, 3])
        return model

    inputs = {"a": X, "b": np.arange(32, dtype="int32") % 5}
    assert_sees_what_fit_minimises(make, tmp_path, inputs, [Y, -Y], [np.linspace(0, 2, 32)] * 2)


def test_f_with_an_overridden_compute_loss(tmp_path):
    class Quartic(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return ops.mean((y - y_pred) ** 4) / 100

    def make():
        model = Quartic([keras.Input((3,)), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1.0))
        return model

    assert_sees_what_fit_minimises(make, tmp_path, X, Y)


def test_f_in_mixed_precision_where_it_would_underflow_unscaled(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    fit(linear(AdamHP(11), loss_weights=[1e-7]), callbacks=[monitor := exact(tmp_path)])
    expected = 1e-7 * truth(1, horizon=11, c0=1)[1]["norm"]
    assert monitor.history["gradient/norm"][0] == (1, pytest.approx(expected, rel=0.01))


@only_on("tensorflow")
@pytest.mark.parametrize("fit_in_scope", [False, True])
def test_f_under_a_strategy(tmp_path, fit_in_scope):
    import tensorflow as tf

    def make():
        with mirrored().scope():
            hidden = [layers.Dense(4, kernel_regularizer="l2"), layers.BatchNormalization()]
            model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1)])
            model.compile(keras.optimizers.SGD(1.0), "mse")
        return model

    with mirrored().scope() if fit_in_scope else np.errstate():
        in_order = tf.data.Dataset.from_tensors((X, Y))  # each replica has its own statistics
        assert_sees_what_fit_minimises(make, tmp_path, X, Y, data=in_order)


def test_an_overflowing_loss_scale_is_no_finding(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = fit(linear(AdamHP(11, 1)), epochs=3, callbacks=[monitor := exact(tmp_path)])
    assert 0 < int(model.optimizer.iterations) < 12
    assert [s for s, _ in monitor.history["b/mean"]] == list(
        range(1, int(model.optimizer.iterations) + 1)
    )
    assert monitor.history["gradient/norm"][0][1] == pytest.approx(
        truth(1, horizon=11, c0=1)[1]["norm"], rel=0.01
    )
    assert not monitor.findings


class Jittered(Fixed):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + np.random.normal(size=x.shape).astype("float32"), y


@pytest.mark.parametrize("prebuilt", [True, False])
def test_watching_changes_nothing(tmp_path, prebuilt):
    def run(callbacks):
        keras.utils.set_random_seed(3)
        hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5)]
        model = keras.Sequential([keras.Input((3,))] * prebuilt + [*hidden, layers.Dense(1)])
        model.compile(AdamHP(11), "mse", metrics=["mae"])
        history = model.fit(
            X, Y, batch_size=8, epochs=3, verbose=0, callbacks=callbacks, validation_data=(X, Y)
        )
        return model.variables + model.optimizer.variables, history.history, np.random.random()

    watched, alone = run([monitor := ConvergenceMonitor(tmp_path, Jittered(), every=1)]), run([])
    assert len(monitor.history["gradient/norm"]) == 12
    assert_same_bits(watched[0], alone[0])
    assert watched[1:] == alone[1:]


def test_dropout_differs_between_the_batches_of_a_probe(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dropout(0.5), layers.Dense(1)])
    model.compile(AdamHP(11), "mse")
    fit(model, callbacks=[monitor := exact(tmp_path, (np.ones_like(X), np.ones_like(Y)))])
    assert monitor.history["noise/variance"][0][1] > 0.01
