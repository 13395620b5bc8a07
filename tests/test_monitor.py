import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    BACKEND,
    assert_same_bits,
    fit,
    linear,
    linear_gradient,
    mirrored,
    mlp,
    only_on,
    regression,
    value,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from twin import Twin

from adam_hp_tf import AdamHP, ConvergenceMonitor
from adam_hp_tf.monitor.clock import next_look

X, Y = regression()
BATCHES = np.split(np.arange(32), 4)
approx = functools.partial(pytest.approx, rel=1e-4)


def exact(folder, data=(X, Y), **options):
    return ConvergenceMonitor(
        folder, data, **{"every": 1, "probe_batches": None, "batch_size": 8} | options
    )


def events_in(folder):
    return EventAccumulator(str(folder), {"histograms": 0, "scalars": 0}).Reload()


def curve(events, tag):
    points = events.Scalars(tag)
    assert len({point.step for point in points}) == len(points)
    return {point.step: point.value for point in points}


def truth(epochs, **options):
    """For each update of `linear`: ‖∇f‖ before it, and b, η and the step after."""
    twin, rows = Twin([np.zeros((3, 1))], **options), {}
    for batch in BATCHES * epochs:
        x = twin.x[0]
        twin.apply([linear_gradient(x, X[batch], Y[batch])])
        if twin.s and twin.s not in rows:
            b = np.float64(np.sqrt(twin.v[0]) + twin.epsilon_s)
            rows[twin.s] = {
                "norm": np.linalg.norm(linear_gradient(x, X, Y)),
                "b": b,
                "eta": float(twin.eta_s),
                "step": float(np.abs(twin.x[0] - x).max()),
                "pace": float(twin.eta_s) / b,
            }
    return rows


def ratio(rows, s, span=1):
    return (rows[s]["pace"] / rows[s - span]["pace"]) ** (1 / span) if s > span else np.zeros(3)


@pytest.mark.parametrize("options", [{}, {"variant": "noise_adaptive", "schedule": "cosine"}])
def test_the_event_file_matches_the_closed_form(tmp_path, options):
    fit(linear(AdamHP(12, 1, **options)), epochs=3, callbacks=[monitor := exact(tmp_path)])
    events, rows = events_in(tmp_path), truth(3, horizon=12, c0=1, **options)
    squares = [row["norm"] ** 2 for row in rows.values()]
    expected = {
        "gradient/norm": lambda s: rows[s]["norm"],
        "gradient/norm_sq": lambda s: squares[s - 1],
        "gradient/mean_norm_sq": lambda s: np.mean(squares[:s]),
        "gradient/max_norm_sq": lambda s: np.max(squares[:s]),
        "update/step_size": lambda s: rows[s]["eta"],
        "update/max": lambda s: rows[s]["step"],
        "layers/line/gradient_norm": lambda s: rows[s]["norm"],
        "layers/line/b": lambda s: rows[s]["b"].mean(),
        "layers/line/momentum_ratio": lambda s: ratio(rows, s).mean(),
    }
    for name, reduce in {"min": np.min, "mean": np.mean, "max": np.max}.items():
        expected[f"b/{name}"] = lambda s, f=reduce: f(rows[s]["b"])
        expected[f"momentum_ratio/{name}"] = lambda s, f=reduce: f(ratio(rows, s))
    for tag, function in expected.items():
        assert curve(events, tag) == approx({s: function(s) for s in range(1, 13)}), tag
        assert dict(monitor.history[tag]) == approx(curve(events, tag))
    for tag, values in [("b", rows[12]["b"]), ("momentum_ratio", ratio(rows, 12))]:
        last = events.Histograms(f"{tag}/histogram")[-1]
        histogram = last.histogram_value
        assert (last.step, sum(histogram.bucket)) == (12, 3)
        assert (histogram.min, histogram.max) == approx((values.min(), values.max()))


def test_packed_and_large_variables_are_summed_by_layer(tmp_path):
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(50_000, name="a"), layers.Dense(1, name="b")]
    )
    model.compile(AdamHP(11), "mse")
    fit(model, callbacks=[monitor := exact(tmp_path, None, every=4)])
    model.optimizer.save_own_variables(state := {})
    b = [
        np.sqrt(state[f"v_{i}"]).ravel() + 1e-6 * np.sqrt((1 - (10 / 11) ** 4) / 11)
        for i in range(4)
    ]
    assert monitor.history["layers/a/b"] == [(4, approx(np.concatenate(b[:2]).mean()))]
    assert monitor.history["layers/b/b"] == [(4, approx(np.concatenate(b[2:]).mean()))]
    assert monitor.history["b/min"] == [(4, approx(np.concatenate(b).min()))]
    assert events_in(tmp_path).Histograms("b/histogram")[0].histogram_value.num == approx(250_001)
    assert "gradient/norm" not in monitor.history


class Fixed(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return X[BATCHES[i]], Y[BATCHES[i]]


def batched():
    if BACKEND == "torch":
        import torch

        rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        return torch.utils.data.DataLoader(rows, batch_size=8)
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).filter(lambda x, y: True)


@pytest.mark.parametrize("data", [Fixed, batched])
def test_the_noise_of_fixed_batches_with_another_optimizer(tmp_path, data):
    fit(linear("sgd"), callbacks=[monitor := ConvergenceMonitor(tmp_path, data())])
    each = np.array([linear_gradient(np.zeros((3, 1)), X[b], Y[b]) for b in BATCHES])
    variance, norm_sq = each.var(axis=0, ddof=1).sum(), np.sum(each.mean(axis=0) ** 2)
    first = {tag: points[0][1] for tag, points in monitor.history.items()}
    assert first["gradient/norm_sq"] == approx(norm_sq)
    assert first["gradient/stochastic_norm"] == approx(np.sqrt(np.sum(each**2) / 4))
    assert first["noise/variance"] == approx(variance)
    assert first["noise/scale"] == approx(8 * variance / norm_sq)
    assert not {"b/mean", "noise/sigma0"} & set(first)


def test_a_last_short_batch_counts_by_its_size(tmp_path):
    fit(linear("sgd"), callbacks=[monitor := exact(tmp_path, batch_size=10)])
    assert monitor.history["gradient/norm"][0][1] == approx(truth(1, horizon=12, c0=1)[1]["norm"])


def test_one_batch_supports_no_estimate(tmp_path):
    fit(linear("sgd"), callbacks=[monitor := exact(tmp_path, probe_batches=1)])
    assert set(monitor.history) == {"gradient/stochastic_norm"}


def test_a_sample_of_the_data_estimates_the_squared_norm_without_bias(tmp_path):
    y = np.random.default_rng(0).normal(size=Y.shape).astype("float32") + Y / 8
    model = linear(keras.optimizers.SGD(0.0))
    fit(
        model,
        epochs=100,
        callbacks=[monitor := exact(tmp_path, (X, y), probe_batches=4, batch_size=4)],
    )
    estimates = [x for _, x in monitor.history["gradient/norm_sq"]]
    expected = np.sum(linear_gradient(np.zeros((3, 1)), X, y) ** 2)
    bias_if_uncorrected = np.mean([x for _, x in monitor.history["noise/variance"]]) / 8
    assert abs(np.mean(estimates) - expected) < bias_if_uncorrected / 2


class Oracle(keras.utils.PyDataset):
    """Fair signs for the noise of a gradient oracle."""

    def __len__(self):
        return 10**6

    def __getitem__(self, i):
        return np.random.default_rng(i).choice([-1.0, 1.0], (1, 100))


def test_the_affine_fit_recovers_planted_noise_in_a_custom_loop(tmp_path):
    model, optimizer = layers.Dense(100, use_bias=False), AdamHP(200)
    model.build((None, 1))

    def loss_fn(signs):  # ∇f = x, and each of 100 coordinates has σ₀ = σ₁ = 1
        x = ops.stop_gradient(model.kernel.value)
        return ops.sum(model.kernel * (x + signs * ops.sqrt(1 + x * x)))

    monitor = ConvergenceMonitor(tmp_path, Oracle(), every=1, optimizer=optimizer, loss_fn=loss_fn)
    monitor.set_model(model)
    monitor.on_train_begin()
    for step in range(200):
        model.kernel.assign(np.full((1, 100), 3 * 0.98**step))
        monitor.on_train_batch_begin(step)
        optimizer.apply([ops.ones((1, 100))], model.trainable_variables)
        monitor.on_train_batch_end(step)
    monitor.on_train_end()
    assert monitor.history["noise/sigma0"][-1] == (200, pytest.approx(10, rel=0.15))
    assert monitor.history["noise/sigma1"][-1] == (200, pytest.approx(1, rel=0.15))
    assert monitor.history["noise/sigma1"][0][0] > 10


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


def test_steps_count_updates_under_accumulation(tmp_path):
    options = {"horizon": 11, "c0": 1, "gradient_accumulation_steps": 3}
    fit(linear(AdamHP(**options)), epochs=6, callbacks=[monitor := exact(tmp_path, every=2)])
    rows, steps = truth(6, **options), [2, 4, 6, 8]
    assert dict(monitor.history["gradient/norm"]) == approx({s: rows[s]["norm"] for s in steps})
    assert dict(monitor.history["momentum_ratio/max"]) == approx(
        {s: ratio(rows, s).max() for s in steps}
    )


@only_on("tensorflow", "jax")
def test_steps_per_execution_gives_each_value_its_own_step(tmp_path):
    model = linear(AdamHP(12, 1), steps_per_execution=2)
    fit(model, epochs=3, callbacks=[monitor := exact(tmp_path, every=4)])
    rows = truth(3, horizon=12, c0=1)
    assert dict(monitor.history["gradient/norm"]) == approx(
        {s: rows[s]["norm"] for s in (3, 7, 11)}
    )
    expected = {s: ratio(rows, s, span=2).mean() for s in (4, 8, 12)}
    assert dict(monitor.history["momentum_ratio/mean"]) == approx(expected)


def test_several_fits_and_a_resume_make_one_curve(tmp_path):
    model, monitor = linear(AdamHP(12, 1)), exact(tmp_path / "logs")
    fit(model, callbacks=[monitor]).save(tmp_path / "model.keras")
    fit(model, callbacks=[monitor])
    assert [s for s, _ in monitor.history["b/mean"]] == list(range(1, 9))
    resumed = exact(tmp_path / "logs")
    fit(keras.saving.load_model(tmp_path / "model.keras"), epochs=2, callbacks=[resumed])
    rows = truth(3, horizon=12, c0=1)
    squares = [row["norm"] ** 2 for row in rows.values()]
    assert resumed.history["gradient/mean_norm_sq"] == [
        (s, approx(np.mean(squares[:s]))) for s in rows
    ]
    assert dict(resumed.history["momentum_ratio/min"]) == approx(
        {s: ratio(rows, s).min() for s in rows}
    )
    assert [finding.kind for finding in resumed.findings].count("horizon_mismatch") == 1


def test_the_first_ratio_after_loading_weights(tmp_path):
    fit(linear(AdamHP(12, 1))).save_weights(tmp_path / "model.weights.h5")
    (model := linear(AdamHP(12, 1))).load_weights(tmp_path / "model.weights.h5")
    fit(model, callbacks=[monitor := exact(tmp_path, None)])
    expected = ratio(truth(2, horizon=12, c0=1), 5).mean()
    assert monitor.history["momentum_ratio/mean"][0] == (5, approx(expected))


def test_events_are_on_disk_as_soon_as_they_are_logged(tmp_path):
    seen = []
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(
            max(curve(events_in(tmp_path), "b/mean"))
        )
    )
    fit(linear(AdamHP(11)), callbacks=[exact(tmp_path), reader])
    assert seen == [1, 2, 3, 4]


def test_no_ratio_is_logged_after_a_step_size_of_zero(tmp_path):
    from_zero = keras.optimizers.schedules.PolynomialDecay(0.0, 4, 0.1)
    fit(linear(AdamHP(11, learning_rate=from_zero)), callbacks=[monitor := exact(tmp_path, None)])
    assert [s for s, _ in monitor.history["momentum_ratio/max"]] == [1, 3, 4]


def test_the_default_is_dense_at_first_and_then_thin():
    steps = {next_look(done, None) for done in range(10_000)}
    assert sum(s <= 300 for s in steps) >= 20
    assert len(steps) <= 30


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


class TwoPlayers(keras.Model):
    """Has no `call`, and trains one of its layers with an optimizer of its own."""

    def __init__(self):
        super().__init__()
        self.player, self.other = linear("sgd"), mlp()
        self.own_optimizer = AdamHP(11, 1)

    def player_loss(self, batch):
        return ops.mean((self.player(batch[0]) - batch[1]) ** 2) + ops.sum(self.other(batch[0]))

    def train_step(self, batch):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.player_loss(batch)
        weights = self.player.trainable_weights
        self.own_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


@only_on("tensorflow")
def test_a_custom_train_step(tmp_path):
    (model := TwoPlayers()).compile()
    with pytest.raises(ValueError, match="needs `optimizer`.*and `loss_fn`"):
        fit(model, callbacks=[exact(tmp_path)])
    monitor = exact(tmp_path, optimizer=model.own_optimizer, loss_fn=model.player_loss)
    fit(model, callbacks=[monitor])
    rows = truth(1, horizon=11, c0=1)
    assert dict(monitor.history["gradient/norm"]) == approx({s: rows[s]["norm"] for s in rows})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": iter([(X, Y)])}, "one-shot iterator"),
        ({"data": (X, Y)}, "batch_size=None"),
        ({"data": (X, Y[:5]), "batch_size": 8}, "same number of rows"),
        ({"data": "train.csv"}, "data='train.csv'"),
        ({"batch_size": 8}, "batch_size=8"),
        ({"every": 0}, "every=0"),
        ({"probe_batches": 0.5}, "probe_batches=0.5"),
        ({"optimizer": "adam"}, "optimizer='adam'"),
        ({"loss_fn": "mse"}, "loss_fn='mse'"),
        ({"log_dir": __file__}, "log_dir="),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ConvergenceMonitor(**{"log_dir": "logs", "data": Fixed()} | options)
