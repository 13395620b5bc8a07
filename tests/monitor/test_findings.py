import keras
import numpy as np
import pytest
from keras import layers, ops
from support import fit, linear, mlp, regression
from tensorboard.plugin_util import markdown_to_safe_html

from adam_hp_tf import AdamHP, ConvergenceMonitor

X, Y = regression()


def watch(model, folder, epochs=6, data=(X, Y), **options):
    monitor = ConvergenceMonitor(folder, data, batch_size=8, **options)
    fit(model, epochs=epochs, callbacks=[monitor])
    return {finding.kind: finding for finding in monitor.findings}


def with_middle(middle, name="first"):
    stack = [layers.Dense(4, name=name), layers.Lambda(middle), layers.Dense(1, name="last")]
    model = keras.Sequential([keras.Input((3,)), *stack])
    model.compile(AdamHP(24), "mse")
    return model


@pytest.mark.parametrize("horizon", [24, None])
def test_a_healthy_run_has_none(tmp_path, horizon):
    assert watch(mlp(AdamHP(horizon, 0.1)), tmp_path) == {}


@pytest.mark.parametrize("horizon", [11, 1000])
def test_a_wrong_horizon_is_told_once_at_the_start(tmp_path, horizon, capsys):
    finding = watch(mlp(AdamHP(horizon)), tmp_path)["horizon_mismatch"]
    assert finding.step == 1
    assert f"24 updates, but the horizon is {horizon:,}" in finding.message
    assert capsys.readouterr().out.count("warning") == 1


def test_a_growing_gradient(tmp_path):
    assert (
        "'line'"
        in watch(linear(keras.optimizers.SGD(3.0)), tmp_path, 2)["gradient_growing"].message
    )


def test_a_gradient_that_is_not_finite_names_its_layer(tmp_path):
    finding = watch(with_middle(lambda x: x + ops.sqrt(x - x)), tmp_path)["gradient_not_finite"]
    assert finding.step == 1
    assert "in layer 'first'." in finding.message


def test_a_nan_between_two_looks_is_told_at_once(tmp_path):
    y = np.where(np.arange(32)[:, None] == 10, np.nan, Y)
    monitor = ConvergenceMonitor(tmp_path, None, every=1000)
    linear(AdamHP(11)).fit(X, y, batch_size=4, shuffle=False, verbose=0, callbacks=[monitor])
    assert [finding[:2] for finding in monitor.findings] == [("gradient_not_finite", 4)]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_layer_without_gradient_and_an_odd_name(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    name = "a-__b__"
    found = watch(with_middle(lambda x: ops.stop_gradient(x), name), tmp_path)
    assert list(found) == ["no_gradient"]
    assert f"reaches layer '{name}'." in found["no_gradient"].message
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("findings/no_gradient")
    assert "<strong>" not in markdown_to_safe_html(event.tensor_proto.string_val[0])


def test_epsilon_that_dominates_b(tmp_path):
    found = watch(with_middle(lambda x: ops.stop_gradient(x) + x * 1e-10), tmp_path)
    assert list(found) == ["epsilon_dominates"]
    assert "in layer 'first'," in found["epsilon_dominates"].message


@pytest.mark.parametrize(("guard", "when"), [(True, "update 21 "), (False, "updates 20 and 24")])
@pytest.mark.parametrize(("large", "is_spike"), [(slice(20, 21), True), (slice(20, None), False)])
def test_a_spike_is_told_from_a_lasting_rise(tmp_path, large, is_spike, guard, when):
    scale = np.ones((60, 1, 1), "float32")
    scale[large] = 1000
    x, y = np.tile(X[:8], (60, 1)), (Y[:8] * scale).reshape(-1, 1)
    monitor = ConvergenceMonitor(tmp_path, None)
    model = linear(AdamHP(60, 0.1, spike_guard=guard))
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=[monitor])
    assert [finding.kind for finding in monitor.findings] == ["spike"] * is_spike
    assert all(when in finding.message for finding in monitor.findings)


def test_dominant_noise_is_advice(tmp_path, capsys):
    mirrored = np.tile(X, (2, 1)), np.concatenate([Y, -Y])  # so ∇f is zero where the run starts
    assert list(watch(linear(AdamHP(24, 1e-4)), tmp_path, data=mirrored)) == ["noise_dominates"]
    assert "warning" not in capsys.readouterr().out
