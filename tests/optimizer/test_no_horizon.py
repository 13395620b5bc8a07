"""`AdamHP()`: the rule with constants that follow the updates made so far."""

import keras
import numpy as np
import pytest
from support import apply, assert_all_close, assert_same_bits, fit, linear, mlp, value
from twin import VARIANTS, Twin

from adam_hp_tf import AdamHP

SHAPES = [(3, 2), (2,), (3, 3, 40, 4), (70, 300)]


@pytest.mark.parametrize(
    "options",
    [
        *({"c0": 0.3, "variant": variant} for variant in VARIANTS),
        {"c0": 0.3, "beta_2": 0.95},
        {"learning_rate": 0.01},
    ],
    ids=str,
)
def test_matches_the_twin_beyond_the_warm_up(options):
    rng = np.random.default_rng(0)
    xs = [keras.Variable("zeros", shape) for shape in SHAPES]
    optimizer, twin = AdamHP(**options), Twin(map(value, xs), **options)
    for _ in range(120):
        gradients = [np.float32(rng.normal(size=shape)) for shape in SHAPES]
        promised = float(optimizer.learning_rate), optimizer.beta_2
        apply(optimizer, gradients, xs)
        twin.apply(gradients)
        assert promised == pytest.approx((twin.scheduled_eta(), twin.beta_2), 1e-6)
    assert_all_close(xs, twin.x, rtol=1e-4, atol=1e-5)


def test_a_given_learning_rate_trains_as_keras_adam_does():
    ours, theirs = (
        fit(mlp(o), 5) for o in (AdamHP(learning_rate=0.01), keras.optimizers.Adam(0.01))
    )
    assert_all_close(ours.weights, theirs.get_weights(), atol=1e-4)


@pytest.mark.parametrize("done", [10**4, 10**7, 2 * 10**9])
def test_a_long_run_keeps_a_memory_that_float32_can_hold(done):
    x, optimizer = keras.Variable([0.0]), AdamHP(learning_rate=1)
    optimizer.iterations.assign(done)
    apply(optimizer, [[1.0]], [x])
    optimizer.save_own_variables(state := {})
    gap = 1 - Twin([], learning_rate=1).beta_2_at(done + 1)
    assert state["v_0"] == pytest.approx(max(float(gap), 1e-6), 1e-5)
    assert "carry_0" not in state


def test_the_size_of_a_table_or_a_bias_is_no_fan_in():
    names = ["embeddings", "bias", "kernel"]
    xs = [keras.Variable("zeros", (5000, 2), name=name) for name in names]
    apply(optimizer := AdamHP(), [np.ones((5000, 2))] * 3, xs)
    table, bias, kernel = (-value(x)[0, 0] / value(optimizer.scalars["last_eta"]) for x in xs)
    assert min(table, bias) > 1 > kernel


def halving(epoch, eta):
    return eta / 2 if epoch == 1 else eta


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_second_fit_and_a_resume_go_on_alike(tmp_path, wrapped, scheduled):
    def start():
        optimizer = keras.optimizers.LossScaleOptimizer(AdamHP(), 4.0) if wrapped else AdamHP()
        return mlp(optimizer), [keras.callbacks.LearningRateScheduler(halving)] * scheduled

    model, callbacks = start()
    fit(model, 2, callbacks=callbacks).save(tmp_path / "model.keras")
    resumed = fit(keras.saving.load_model(tmp_path / "model.keras"), 2)
    unbroken, callbacks = start()
    fit(unbroken, 4, callbacks=callbacks)
    assert_same_bits(resumed.weights, unbroken.weights)
    assert_same_bits(fit(model, 2).weights, unbroken.weights)


def rates_in_fit(optimizer, callback, epochs):
    """η of each update."""
    rates = []

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            rates.append(float(self.model.optimizer.learning_rate))

    fit(linear(optimizer), epochs, callbacks=[callback, Recorder()])
    return np.array(rates)


@pytest.mark.parametrize("asked", [1e-5, 0.1])
def test_a_scheduler_gets_the_rate_that_it_asks_for(asked):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: asked / (1 + epoch))
    expected = np.repeat(asked / np.array([1, 2, 3]), 4)
    assert rates_in_fit(AdamHP(), scheduler, 3) == pytest.approx(expected, 1e-6)


def test_under_a_scheduler_every_variable_trains_as_with_keras_adam():
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch))
    ours, theirs = (fit(mlp(o), 3, callbacks=[scheduler]) for o in (AdamHP(), "adam"))
    assert_all_close(ours.weights, theirs.get_weights(), atol=1e-4)


def test_a_plateau_rescales_the_rest_of_the_curve():
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
    unchanged = keras.callbacks.LearningRateScheduler(lambda epoch, eta: eta)
    ratios = rates_in_fit(optimizer := AdamHP(), plateau, 4) / rates_in_fit(AdamHP(), unchanged, 4)
    assert ratios == pytest.approx(np.repeat([1, 1, 0.5, 0.25], 4), 1e-5)
    assert AdamHP.from_config(optimizer.get_config()).c0 == pytest.approx(AdamHP().c0 / 8)


def test_a_schedule_that_is_assigned_is_eta_itself():
    x, optimizer = keras.Variable([0.0]), AdamHP()
    optimizer.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.25, 10, 0.5)
    apply(optimizer, [[1.0]], [x])
    assert value(x) == pytest.approx(-0.25, 1e-5)


def test_c0_is_never_loaded_as_a_learning_rate(tmp_path):
    fit(mlp(AdamHP())).save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="its own learning rate.*a given learning rate"):
        mlp(AdamHP(learning_rate=1e-3)).load_weights(path)
