import keras
import numpy as np
import pytest
from keras import ops
from support import apply, assert_all_close, fit, mlp, only_on, value
from twin import VARIANTS, Twin

from adam_hp_tf import AdamHP, rule


def first_step(g, dtype="float32", horizon=1000, **options):
    x = keras.Variable(np.zeros(np.shape(g)), dtype=dtype)
    apply(AdamHP(horizon, **({"learning_rate": 1e-3} | options)), [np.array(g)], [x])
    return -value(x)


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_the_twin_on_heavy_tails_over_ten_orders_of_magnitude(variant, schedule):
    rng = np.random.default_rng(0)
    x = keras.Variable(np.zeros(200, "float32"))
    options = {"horizon": 50, "c0": 0.5, "variant": variant, "schedule": schedule}
    optimizer, twin = AdamHP(**options), Twin([value(x)], **options)
    for _ in range(60):
        g = (rng.standard_t(2, 200) * np.logspace(-6, 4, 200)).astype("float32")
        apply(optimizer, [g], [x])
        twin.apply([g])
        assert_all_close([x], twin.x, rtol=1e-5, atol=1e-6)


def test_vanilla_matches_keras_adam_through_fit():
    # The two place ε differently, so it is too small to matter in either.
    ours = fit(mlp(AdamHP(100, c0=0.1, epsilon_0=1e-11)), epochs=5)
    theirs = fit(mlp(keras.optimizers.Adam(0.01, beta_2=0.99, epsilon=1e-12)), epochs=5)
    assert_all_close(ours.weights, theirs.get_weights())


@pytest.mark.parametrize("horizon", [1e2, 1e4, 1e6, 1e7, 1e8, 1e9])
@pytest.mark.parametrize("variant", ["vanilla", "noise_adaptive"])
def test_each_step_is_right_to_1e_6_at_any_horizon(horizon, variant):
    g = np.array([1e3, 1.0, 1e-5, 1e-9, 2e-15], "float32")
    x = keras.Variable(np.zeros(5, "float32"))
    optimizer, twin = AdamHP(horizon, 0.1, variant=variant), Twin([g], horizon, 0.1, variant)
    for done in [0, 1, 2, 1000, int(horizon) - 1]:
        x.assign(np.zeros(5))
        optimizer.iterations.assign(done)
        twin.x, twin.s = [np.zeros(5)], done
        apply(optimizer, [g], [x])
        twin.apply([g])
        # The smallest g has a square that underflows, which only a first step makes up for.
        exact = slice(None) if done == 0 else slice(4)
        assert_all_close([value(x)[exact]], [twin.x[0][exact]], rtol=1e-6, atol=0)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("horizon", [10**6, 10**7])
def test_v_does_not_stall_over_a_whole_long_run(horizon):
    constants = AdamHP(horizon).constants
    g = ops.convert_to_tensor([1.0, 0.3])

    def run():
        start = (g * 0,) * (3 if constants.needs_carry else 2)
        return ops.fori_loop(0, horizon, lambda _, x: rule.next_moments(constants, g, *x), start)

    from adam_hp_tf._backend import backend

    v = backend.traced(run, jit=True)()[1]
    assert_all_close([v], [value(g) ** 2 * (1 - np.exp(-1))], rtol=0.005)


@pytest.mark.parametrize("jit_compile", [True, False])
def test_v_keeps_changes_far_below_its_rounding(jit_compile):
    x = keras.Variable([0.0])
    optimizer = AdamHP(1e9, jit_compile=jit_compile)
    for g in [1e9**0.5] + [3.0] * 100:
        apply(optimizer, [[g]], [x])
    optimizer.save_own_variables(state := {})
    first = float(np.float32(np.float32(1e9**0.5) ** 2) * np.float32(1e-9))
    assert float(state["v_0"][0]) + float(state["carry_0"][0]) - first == pytest.approx(8e-7, 1e-3)


def test_epsilon_is_bias_corrected_too():
    assert first_step([1e-5], horizon=1e6, epsilon_0=1e-4) == pytest.approx(9.90099e-4, 1e-6)


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
@pytest.mark.parametrize("g", [1e-4, 1.0, 6e4])
def test_half_precision_variables(dtype, rounding, g):
    assert first_step([g], dtype, epsilon_0=1e-9) == pytest.approx(1e-3, rounding)


def test_eta_is_not_rounded_to_a_half_precision_floatx():
    keras.config.set_floatx("float16")
    assert float(AdamHP(1e9, 0.001).learning_rate) == pytest.approx(0.001 / 1e9**0.5, 1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float64_variables(float64, variant):
    rng = np.random.default_rng(0)
    xs = [keras.Variable(rng.normal(size=size), dtype="float64") for size in (5, 3)]
    options = {"c0": 0.3, "variant": variant, "schedule": "cosine", "weight_decay": 0.1}
    options |= {"global_clipnorm": 1.1, "use_ema": True, "ema_overwrite_frequency": 3}
    optimizer, twin = AdamHP(40, **options), Twin(map(value, xs), 40, **options)
    for _ in range(10):
        gradients = [rng.normal(size=x.shape) for x in xs]
        apply(optimizer, gradients, xs)
        twin.apply(gradients)
    assert_all_close(xs, twin.x, rtol=1e-12, atol=0)


@pytest.mark.parametrize("clipping", [None, "clipvalue", "clipnorm", "global_clipnorm"])
def test_huge_gradients_take_the_usual_step(clipping):
    options = {clipping: 1.0} if clipping else {}
    for size in [1e20, 3e38]:
        assert first_step([size, -size], **options) == pytest.approx([1e-3, -1e-3], 1e-6)


def test_clipping_keeps_the_direction_of_a_huge_gradient():
    step = first_step([1e30, 1e24], clipnorm=1.0, horizon=100, epsilon_0=1e-5)
    assert step == pytest.approx([1e-3, 0.5e-3], 1e-5)


@pytest.mark.parametrize("epsilon_0", [1e-6, 1e-30, 1e-60])
def test_any_finite_gradient_gives_a_bounded_step(epsilon_0):
    g = np.concatenate([[0], np.logspace(-44, 38, 83)])
    step = first_step(g, learning_rate=None, c0=1, variant="noise_adaptive", epsilon_0=epsilon_0)
    assert np.all((step >= 0) & (step <= 1 / np.sqrt(1 - 0.9 / 0.999)))


@pytest.mark.parametrize("clipping", [None, "clipvalue", "clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_nonfinite_gradient_reaches_the_weights(bad, clipping):
    assert np.isnan(first_step([bad, 1.0], **({clipping: 1.0} if clipping else {}))[0])


def test_skipping_is_the_default_under_mixed_float16_only():
    assert not AdamHP(100).skip_nonfinite
    keras.config.set_dtype_policy("mixed_float16")
    assert first_step([np.inf, 1.0]).tolist() == [0, 0]
    assert not AdamHP(100, skip_nonfinite=False).skip_nonfinite


@only_on("tensorflow", "jax")
def test_a_complex_variable_is_refused():
    x = keras.Variable(np.ones(2, "complex64"), dtype="complex64", name="phase")
    with pytest.raises(ValueError, match="`phase` is complex64"):
        AdamHP(100).build([x])
