import re

import keras
import numpy as np
import pytest
from support import apply, only_on, value

from adam_hp_tf import AdamHP


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *[("horizon", x) for x in (0, -2, 99.5, True, "100", np.inf, 2**31, [100])],
        *[("c0", x) for x in (0, -1, np.nan, "0.1")],
        *[("beta_1", x) for x in (-0.1, 1)],
        *[("beta_2", x) for x in (0.9, 1)],
        ("epsilon_0", 0),
        ("epsilon", 1e-7),
        ("variant", "adam"),
        ("schedule", "linear"),
        ("learning_rate", -1.0),
        ("spike_guard", "no"),
        ("jit_compile", "yes"),
        ("skip_nonfinite", "no"),
        ("weight_decay", -0.1),
        ("clipnorm", -1),
        ("loss_scale_factor", 0),
        ("gradient_accumulation_steps", 2.5),
        ("ema_momentum", np.nan),
    ],
)
def test_a_bad_argument_is_refused_by_name_and_value(name, bad):
    with pytest.raises(ValueError, match=re.escape(f"{name}={bad!r}")):
        AdamHP(**{"horizon": 100} | {name: bad})


def test_a_learning_rate_in_first_place_is_explained():
    with pytest.raises(ValueError, match="first argument of AdamHP is the horizon"):
        AdamHP(1e-3)


def test_the_cosine_needs_a_horizon():
    with pytest.raises(ValueError, match="`horizon` must be .*cosine"):
        AdamHP(schedule="cosine")


@pytest.mark.parametrize(
    ("horizon", "eta"), [(1, 1e-3), (10, 1e-3), (100, 1e-3), (400, 2e-3), (2500, 2e-3), (1e4, 1e-3)]
)
def test_the_default_eta_is_adams_on_a_short_horizon(horizon, eta):
    x, optimizer = keras.Variable([0.0]), AdamHP(horizon)
    apply(optimizer, [[1.0]], [x])
    assert value(x) == pytest.approx(-eta, 1e-5)
    assert optimizer.beta_1 < optimizer.beta_2 < 1


def test_c0_and_learning_rate_exclude_each_other():
    with pytest.raises(ValueError, match="c0=0.1, learning_rate=0.01"):
        AdamHP(100, 0.1, learning_rate=0.01)


@pytest.mark.parametrize("horizon", [1e4, np.int64(10_000), np.float32(1e4), np.array(10_000)])
def test_horizons_as_users_write_them(horizon):
    optimizer = AdamHP(horizon, 0.5)
    assert type(optimizer.horizon) is int
    assert (optimizer.horizon, optimizer.beta_2) == (10_000, 0.9999)
    assert float(optimizer.learning_rate) == pytest.approx(0.005)


@only_on("tensorflow")
def test_a_cardinality_must_be_known_and_finite():
    import tensorflow as tf

    data = tf.data.Dataset.range(50)
    assert AdamHP(2 * data.cardinality()).horizon == 100
    for unusable in [data.repeat(), data.filter(lambda x: x > 1)]:
        with pytest.raises(ValueError, match="infinite or its length unknown"):
            AdamHP(3 * unusable.cardinality())


@pytest.mark.parametrize("name", ["horizon", "variant", "beta_1", "beta_2", "epsilon_0"])
def test_constants_cannot_be_set(name):
    with pytest.raises(AttributeError, match=f"`{name}` is fixed"):
        setattr(AdamHP(100), name, 0.5)


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"`w` has the shape \(3, 2\)"):
        apply(
            AdamHP(100), [np.ones((3, 2))], [keras.Variable(np.ones((2, 3), "float32"), name="w")]
        )


def test_the_config_follows_a_changed_learning_rate():
    optimizer = AdamHP(100, 0.5, 0.8, 1e-3, "uncorrected", beta_2=0.95, clipnorm=1)
    assert AdamHP.from_config(optimizer.get_config()).get_config() == optimizer.get_config()
    assert optimizer.get_config()["c0"] == 0.5
    optimizer.learning_rate = 0.25
    assert float(AdamHP.from_config(optimizer.get_config()).learning_rate) == 0.25


def test_an_unknown_variable_is_refused_even_without_a_gradient():
    known, unknown, optimizer = keras.Variable([0.0]), keras.Variable([0.0]), AdamHP(100)
    optimizer.build([known])
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply([keras.ops.ones(1), None], [known, unknown])
