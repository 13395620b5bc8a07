import copy
import pickle

import keras
import numpy as np
import pytest
from released import busy
from support import apply, assert_all_close, assert_same_bits, fit, mlp, only_on

from adam_hp_tf import AdamHP
from adam_hp_tf._update import packing

GUARD = 5  # values


def through_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_weights_file(model, folder, built=False):
    model.save_weights(folder / "model.weights.h5")
    other = mlp(busy())
    if built:
        fit(other, epochs=2)
    other.load_weights(folder / "model.weights.h5")
    return other


def through_checkpoint(model, folder, built=False):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(folder / "checkpoint")
    other = mlp(busy())
    if built:
        fit(other, epochs=2)
    tf.train.Checkpoint(model=other, optimizer=other.optimizer).restore(path).expect_partial()
    return other


def through_the_optimizer_alone(model, folder):
    other = mlp(copy.deepcopy(pickle.loads(pickle.dumps(model.optimizer))))
    other.set_weights(model.get_weights())
    return other


@pytest.mark.parametrize(
    "reload",
    [
        through_keras_file,
        through_weights_file,
        lambda *args: through_weights_file(*args, built=True),
        pytest.param(through_checkpoint, marks=only_on("tensorflow")),
        pytest.param(lambda *a: through_checkpoint(*a, built=True), marks=only_on("tensorflow")),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: copy.deepcopy(model),
        through_the_optimizer_alone,
    ],
)
def test_going_on_after_a_reload_is_like_never_stopping(reload, tmp_path):
    model = fit(mlp(busy()))
    other = reload(model, tmp_path)
    assert_same_bits(fit(other, epochs=2).weights, fit(model, epochs=2).weights)


def test_a_saved_accumulator_holds_only_the_gradients_since_the_last_update():
    x, optimizer, held = keras.Variable([0.0]), AdamHP(100, gradient_accumulation_steps=2), []
    for gradient in (2.0, 4.0, 8.0):
        apply(optimizer, [[gradient]], [x])
        optimizer.save_own_variables(saved := {})
        held.append(saved["accumulator_0"].item())
    assert held == [1, 0, 4]


def test_a_reload_under_mixed_float16(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = fit(mlp(AdamHP(100, schedule="cosine")), epochs=3)
    other = through_keras_file(model, tmp_path)
    assert int(other.optimizer.iterations) > 0
    assert_same_bits(fit(other).weights, fit(model).weights)


def test_the_file_does_not_depend_on_the_packing(tmp_path, monkeypatch):
    model = fit(mlp(busy()))
    monkeypatch.setattr(packing, "LARGEST_PACKED", 0)
    other = through_keras_file(model, tmp_path)
    assert len(other.optimizer.variables) > len(model.optimizer.variables)
    assert_all_close(fit(other).weights, fit(model).get_weights())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"horizon": 1000}, r"beta_2=0.99 \(horizon 100\).*beta_2=0.999 .*before `compile`"),
        ({"variant": "uncorrected"}, "'vanilla'.*'uncorrected'.*before `compile`"),
        ({"horizon": None}, "horizon 100.*no horizon"),
        ({"use_ema": True}, "use_ema"),
    ],
)
def test_state_of_other_settings_is_refused(other, message, tmp_path):
    trained = fit(mlp(AdamHP(100)))
    trained.save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match=message):
        fit(mlp(AdamHP(**{"horizon": 100} | other))).load_weights(path)
    (model := mlp()).load_weights(path)
    assert_same_bits(model.weights, trained.weights)


def test_state_is_kept_after_a_layer_was_frozen(tmp_path):
    model = fit(mlp(AdamHP(100)))
    model.layers[0].trainable = False
    with pytest.warns(UserWarning, match="hidden/kernel.*no longer trainable"):
        other = through_keras_file(model, tmp_path)
    model.optimizer.save_own_variables(before := {})
    other.optimizer.save_own_variables(after := {})
    assert_same_bits([after["m_0"], after["v_1"]], [before["m_2"], before["v_3"]])
    assert int(other.optimizer.iterations) == 4


def test_waiting_state_for_other_variables_is_refused_every_time():
    optimizer = copy.deepcopy(fit(mlp(AdamHP(100))).optimizer)
    x = keras.Variable([1.0])
    for _ in range(2):
        with pytest.raises(ValueError, match="4 trainable weights.*frozen"):
            apply(optimizer, [[1.0]], [x])


def test_weights_saved_with_keras_adam_load_with_a_warning(tmp_path):
    theirs = fit(mlp(keras.optimizers.Adam()))
    theirs.save_weights(tmp_path / "adam.weights.h5")
    with pytest.warns(UserWarning, match="another optimizer"):
        (ours := mlp(AdamHP(100))).load_weights(tmp_path / "adam.weights.h5")
    assert_same_bits(ours.weights, theirs.weights)


@pytest.mark.parametrize(("horizon", "values"), [(1e6, 2), (1e6 + 1, 3)])
def test_the_size_of_the_state(horizon, values):
    model, optimizer = mlp(), AdamHP(horizon)
    optimizer.build(model.weights)
    sizes = [int(np.prod(x.shape)) for x in optimizer.variables]
    assert sum(size for size in sizes if size > 1) == GUARD + values * model.count_params()


def test_a_state_tree_holds_the_state_of_several_packs(monkeypatch):
    monkeypatch.setattr(packing, "MOST_MEMBERS", 2)
    model = fit(mlp(AdamHP(100, name="optimizer")))
    tree = model.get_state_tree(value_format="numpy_array")
    expected = fit(model).get_weights()
    model.set_state_tree(tree)
    assert_same_bits(fit(model).weights, expected)
