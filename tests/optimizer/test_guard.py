import copy

import keras
import numpy as np
import pytest
from support import apply, assert_all_close, assert_same_bits, linear, value
from twin import Twin

from adam_hp_tf import AdamHP

SHAPES = [(5,), (130, 130)]
CLIPPING = [{"global_clipnorm": 1e4}, {"clipnorm": 1e4}, {"clipvalue": 100.0}]
CLIPPING += [options | {"loss_scale_factor": 4.0} for options in CLIPPING]


def run(scales, optimizer, twin=None):
    rng, xs = np.random.default_rng(0), [keras.Variable("zeros", shape) for shape in SHAPES]
    for scale in scales:
        gradients = [np.float32(scale * rng.normal(size=shape)) for shape in SHAPES]
        apply(optimizer, gradients, xs)
        if twin:
            twin.apply(gradients)
    return xs


def mean_v(optimizer):
    optimizer.save_own_variables(state := {})
    return state["v_1"].mean()


@pytest.mark.parametrize(
    "options",
    [{}, {"horizon": None}, {"gradient_accumulation_steps": 2}, *CLIPPING],
    ids=str,
)
def test_spikes_and_a_rise_match_the_twin(options):
    scales = [1] * 24 + [1e3, 1, 1, 1e6, 1e2] + [1] * 20 + [1e3] * 20 + [1, 1e5]
    options = {"horizon": 100, "c0": 0.1} | options
    twin = Twin(map(np.zeros, SHAPES), **options)
    assert_all_close(run(scales, AdamHP(**options), twin), twin.x)


@pytest.mark.parametrize(
    "scales",
    [np.geomspace(1, 1e8, 30), [1, 30, 1, 0, 100], [1] + [1e-6] * 30 + [1], [0] * 20 + [1] * 3],
    ids=["growing", "uneven at first", "rarely large", "zero at first"],
)
def test_a_run_with_no_spike_has_the_papers_bits(scales):
    assert_same_bits(run(scales, AdamHP(100)), run(scales, AdamHP(100, spike_guard=False)))


@pytest.mark.parametrize("spike", [1e3, 1e25])
def test_a_spike_in_every_epoch_never_gets_through(spike):
    run(([1] * 11 + [spike]) * 12, guarded := AdamHP(1000))
    run([1] * 12 * 12, clean := AdamHP(1000))
    assert mean_v(guarded) == pytest.approx(mean_v(clean), rel=0.1)


@pytest.mark.parametrize("pattern", [[1e6], [1e6, 1]], ids=["in every batch", "in every other"])
def test_a_lasting_rise_gets_through_within_50_updates(pattern):
    run([1] * 20 + list(np.resize(pattern, 50)), optimizer := AdamHP(1000))
    assert mean_v(optimizer) > 1e12 / 1000
    assert optimizer.last_spike() is None


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_it_hides_no_nonfinite_gradient(bad):
    assert np.isnan(value(run([1] * 12 + [bad], AdamHP(100))[0])).all()


def test_a_run_from_before_the_guard_is_as_unfamiliar_as_a_new_one():
    guarded, plain = AdamHP(1000), AdamHP(1000, spike_guard=False)
    for optimizer in (guarded, plain):
        optimizer.iterations.assign(500)
    assert_same_bits(run([1, 30], guarded), run([1, 30], plain))


def test_a_copy_remembers_what_the_run_has_seen():
    run([1] * 12, optimizer := AdamHP(100))
    run([1e3] + [1] * 4, other := copy.deepcopy(optimizer))
    assert other.last_spike() == (13, pytest.approx(1e3, rel=0.05))


def test_one_bad_label_costs_a_long_horizon_under_a_tenth():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000 * 8, 3)).astype("float32")
    y = (x @ [[1], [-2], [3]] + rng.normal(0, 0.5, (len(x), 1))).astype("float32")

    def final_loss(labels, **options):
        model = linear(AdamHP(100_000, learning_rate=0.02, **options), steps_per_execution=100)
        model.fit(x, labels, batch_size=8, shuffle=False, verbose=0)
        return np.mean((x @ model.get_weights()[0] - y) ** 2)

    spoiled = np.where(np.arange(len(y))[:, None] == 20 * 8, 9999, y)
    clean = final_loss(y)
    assert final_loss(spoiled) < 1.1 * clean < final_loss(spoiled, spike_guard=False) / 2
