import keras
import numpy as np
import pytest
from support import (
    BACKEND,
    apply,
    assert_all_close,
    assert_same_bits,
    fit,
    linear,
    linear_gradient,
    mlp,
    only_on,
    regression,
    value,
)
from twin import Twin

from adam_hp_tf import AdamHP

# Three small variables, which are packed, and a large one, which is not.
SHAPES = [(3, 2), (), (4,), (130, 130)]
ALONE = {
    "nothing": {},
    "clipvalue": {"clipvalue": 0.5},
    "clipnorm": {"clipnorm": 1.5},
    "global_clipnorm": {"global_clipnorm": 100.0},
    "weight_decay": {"weight_decay": 0.5},
    "exclusions": {"weight_decay": 0.5, "excluded": [0, 3]},
    "accumulation": {"gradient_accumulation_steps": 3},
    "averaging": {"use_ema": True, "ema_momentum": 0.7},
    "overwriting_average": {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 2},
    "loss_scale": {"loss_scale_factor": 128.0, "epsilon_0": 1.0},
    "constraint": {"non_negative": [2, 3]},
    "cosine": {"schedule": "cosine"},
    "keras_schedule": {"c0": None, "learning_rate": lambda done: 0.1 * 0.5 ** (done / 2)},
    "missing": {"missing": True},
    "overwrite_with_gradient": {"overwritten": [1]},
    "skipping": {"skip_nonfinite": True},
    "other_betas": {"beta_1": 0.0, "beta_2": 0.5},
}
ALL_BUT_CLIPPING = {
    key: setting
    for name, case in ALONE.items()
    if "clip" not in name
    for key, setting in case.items()
}
UNKNOWN_LENGTH = {
    "horizon": None,
    "schedule": "constant",
    "c0": 0.5,
    "learning_rate": None,
    "clipnorm": 1.5,
}
CASES = ALONE | {
    **{
        f"all_with_{name}": ALL_BUT_CLIPPING | case
        for name, case in ALONE.items()
        if "clip" in name
    },
    "no_horizon": {"horizon": None},
    "all_with_no_horizon": ALL_BUT_CLIPPING | UNKNOWN_LENGTH,
    "no_horizon_and_a_schedule": ALONE["keras_schedule"] | {"horizon": None},
    "all_uncompiled": ALL_BUT_CLIPPING | {"jit_compile": False},
    "all_unaccumulated": {k: v for k, v in ALL_BUT_CLIPPING.items() if "accumulation" not in k},
}


def optimizer_for(xs, options):
    options = dict(options)
    options.pop("missing", None)
    for i in options.pop("overwritten", []):
        xs[i].overwrite_with_gradient = True
    for i in options.pop("non_negative", []):
        xs[i].constraint = keras.constraints.NonNeg()
    if options.get("learning_rate"):
        options["learning_rate"] = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    excluded = options.pop("excluded", None)
    optimizer = AdamHP(**options)
    if excluded:
        optimizer.exclude_from_weight_decay([xs[excluded[0]]], [xs[excluded[1]].name])
    return optimizer


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("case", CASES)
def test_options_match_the_twin(case):
    options = {"horizon": 40, "c0": 0.5} | CASES[case]
    rng = np.random.default_rng(0)
    xs = [
        keras.Variable(rng.normal(size=s), dtype="float32", name=f"x{i}")
        for i, s in enumerate(SHAPES)
    ]
    optimizer, twin = optimizer_for(xs, options), Twin(map(value, xs), **options)
    for call in range(18):
        scale = options.get("loss_scale_factor", 1) * (1 + call % 4) / 2
        gradients = [np.float32(scale * rng.normal(size=shape)) for shape in SHAPES]
        if options.get("missing") and call in (0, 1, 2, 5, 9, 10, 11, 12):
            gradients[0] = gradients[3] = None
        if options.get("skip_nonfinite") and call == 7:
            gradients[2][1] = np.inf
        apply(optimizer, gradients, xs)
        twin.apply(gradients)
        assert_all_close(xs, twin.x)
    optimizer.finalize_variable_values(xs)
    twin.finalize()
    assert_all_close(xs, twin.x)
    assert (int(optimizer.iterations), int(optimizer.skipped_updates)) == (twin.s, twin.skipped)


def test_averaging_counts_updates_and_not_micro_batches():
    x = keras.Variable([0.0])
    optimizer = AdamHP(
        100, learning_rate=1, gradient_accumulation_steps=4, use_ema=True, ema_momentum=0.9
    )
    for _ in range(40):
        apply(optimizer, [[1.0]], [x])
    optimizer.finalize_variable_values([x])
    assert value(x) == pytest.approx(-4.4868, abs=1e-4)


def train_twin(twin, epochs=1):
    x, y = regression()
    for batch in np.split(np.arange(32), 4) * epochs:
        twin.apply([linear_gradient(twin.x[0], x[batch], y[batch])])


@pytest.mark.parametrize("accumulation", [2, 3, 6])
def test_averaging_over_several_calls_of_fit(accumulation):
    options = {"use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": accumulation}
    model, twin = linear(AdamHP(20, 1, **options)), Twin([np.ones((3, 1))], 20, 1, **options)
    model.set_weights(twin.x)
    for _ in range(4):
        fit(model)
        train_twin(twin)
        twin.finalize()
        assert_all_close(model.weights, twin.x)


def test_swap_ema_weights_evaluates_the_average():
    model = linear(AdamHP(20, 1, use_ema=True, ema_momentum=0.5))
    fit(model, validation_data=regression(), callbacks=[keras.callbacks.SwapEMAWeights()])
    loss = model.history.history["val_loss"][0]
    assert loss == pytest.approx(model.evaluate(*regression(), verbose=0), 1e-5)


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
@pytest.mark.parametrize("kind", ["plateau", "scheduler"])
def test_callbacks_that_halve_the_learning_rate(kind, schedule):
    callback = {
        "plateau": keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9),
        "scheduler": keras.callbacks.LearningRateScheduler(
            lambda e, eta: eta / 2 if e > 1 else eta
        ),
    }[kind]
    model = fit(linear(AdamHP(100, 1, schedule=schedule)), epochs=4, callbacks=[callback])
    twin = Twin([np.zeros((3, 1))], 100, 1, schedule=schedule)
    for epoch in range(4):
        twin.eta /= 2 if epoch > 1 else 1
        train_twin(twin)
    assert_all_close(model.weights, twin.x)


def test_raising_the_learning_rate_in_the_warm_up_is_refused():
    optimizer = AdamHP(1000, learning_rate=0.05, schedule="cosine")
    assert float(optimizer.learning_rate) == pytest.approx(0.001)
    with pytest.raises(ValueError, match="warm-up.*learning_rate=0.01"):
        optimizer.learning_rate = 0.01


def test_a_loss_scale_optimizer_changes_nothing():
    scaled = fit(mlp(keras.optimizers.LossScaleOptimizer(AdamHP(20, clipnorm=1.0), 1024.0)))
    assert_all_close(scaled.weights, fit(mlp(AdamHP(20, clipnorm=1.0))).get_weights())


def test_a_frozen_layer_stays():
    model = mlp()
    model.layers[0].trainable = False
    before = model.get_weights()
    model.compile(AdamHP(20, weight_decay=0.1, use_ema=True), "mse")
    fit(model)
    assert_same_bits(model.weights[:2], before[:2])
    assert not np.allclose(value(model.weights[2]), before[2])


def test_options_that_are_reassigned_take_effect():
    x, optimizer = keras.Variable([1.0]), AdamHP(100, learning_rate=0.5)
    apply(optimizer, [[0.0]], [x])
    optimizer.weight_decay = 1.0
    apply(optimizer, [[0.0]], [x])
    assert value(x) == 0.5


def test_a_weight_decay_that_is_a_variable_can_be_scheduled():
    x, decay = keras.Variable([1.0]), keras.Variable(1.0)
    optimizer = AdamHP(100, learning_rate=0.5, weight_decay=decay)
    for setting in [1.0, 0.5]:
        decay.assign(setting)
        apply(optimizer, [[0.0]], [x])
    assert value(x) == 0.5 * 0.75


def test_a_constraint_that_xla_cannot_compile_still_applies():
    class Sorted(keras.constraints.Constraint):
        def __call__(self, w):
            return keras.ops.convert_to_tensor(np.sort(keras.ops.convert_to_numpy(w)))

    x = keras.Variable([0.0, 0.0])
    x.constraint = Sorted()
    apply(AdamHP(100, learning_rate=1), [[-1.0, 1.0]], [x])
    assert_all_close([x], [[-1, 1]])


def test_duplicate_rows_of_a_sparse_gradient_are_summed():
    rows, values = np.ones(64, "int64"), np.ones((64, 2), "float32")
    if BACKEND == "tensorflow":
        import tensorflow as tf

        g = tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant([3, 2]))
    elif BACKEND == "jax":
        from jax.experimental import sparse

        g = sparse.BCOO((values, rows[:, None]), shape=(3, 2))
    else:
        import torch

        g = torch.sparse_coo_tensor(rows[None], values, (3, 2), check_invariants=True)
        g = keras.ops.convert_to_tensor(g)  # moves it to Keras's device
    x = keras.Variable(np.zeros((3, 2), "float32"))
    AdamHP(100, learning_rate=1e-3, epsilon_0=640).apply([g], [x])
    assert_all_close([x], [[[0, 0], [-5e-4, -5e-4], [0, 0]]], atol=0)


def test_an_embedding_through_fit():
    layer = keras.layers.Embedding(3, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    model.compile(AdamHP(100, learning_rate=1e-3, global_clipnorm=1.0), "mse")
    model.fit(np.ones(64, "int32"), np.ones((64, 1)), batch_size=64, verbose=0)
    assert_all_close(model.weights, [[[0], [1e-3], [0]]], atol=0)


@only_on("tensorflow")
def test_a_custom_loop_on_tensorflow_variables():
    import tensorflow as tf

    x, optimizer = tf.Variable([3.0, -1.0]), AdamHP(20, 1)
    twin = Twin([x.numpy()], 20, 1)

    @tf.function
    def train():
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(x**2)
            optimizer.apply_gradients([(tape.gradient(loss, x), x)])

    train()
    for _ in range(3):
        twin.apply([2 * twin.x[0]])
    assert_all_close([x], twin.x)


@only_on("jax", "torch")
def test_a_stateless_loop_leaves_the_variables_alone():
    x, optimizer = keras.Variable([3.0]), AdamHP(20, learning_rate=1)
    optimizer.build([x])
    state = [v.value for v in optimizer.variables]
    weights, state = optimizer.stateless_apply(state, [keras.ops.ones(1)], [x.value])
    assert_all_close([*weights, x, optimizer.iterations, state[0]], [2, 3, 0, 1])
