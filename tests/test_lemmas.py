"""The paper's lemmas, on trajectories of the shipped optimizer in float64.

Arrays have the axes (update, run, coordinate), and index 0 is before the first update.
"""

import types

import keras
import numpy as np
import pytest
from support import apply, value
from twin import Twin

from adam_hp_tf import AdamHP, rule
from adam_hp_tf._backend import ops

T, D, L, SIGMA0, SIGMA1 = 60, 4, 3.0, 2.0, 1.5
ROUNDING = 1 + 1e-9


def true_gradient(x):
    return x + 2 * np.sin(x)


def any_gradients(s, x, m, rng, run):
    """Each run is one kind of sequence. They come from no objective."""
    return np.array(
        [
            rng.standard_cauchy(D) * 10.0 ** rng.integers(-8, 8, D),
            np.full(D, min(run.beta_2 / max(run.beta_1, 0.1), 2) ** s),  # makes Lemma 8 tight
            np.full(D, 1e6 * (s == 1)),  # makes the bounds on the ratio tight
            np.full(D, 1e6 * (s % 20 == 0)),
            np.full(D, (-1.0) ** s),
            np.zeros(D),
            rng.normal(size=D) * run.epsilon,
            rng.normal(size=D),
        ]
    )


def oracle_gradients(s, x, m, rng, run):
    """Noise within (A3): random, with the momentum, against it, uphill, and in bursts."""
    g = true_gradient(x)
    share = rng.uniform(-1, 1, x.shape)
    share[:4] = np.sign(m[0]), -np.sign(m[1]), -np.sign(g[2]), np.full(D, s % 15 == 0)
    return g + share * np.sqrt(SIGMA0**2 + (SIGMA1 * g) ** 2)


def trajectory(gradients, variant, seed, beta_1, beta_2, c0=0.7, epsilon_0=0.01):
    run = types.SimpleNamespace(variant=variant, beta_1=beta_1, beta_2=beta_2, c0=c0)
    run.epsilon, run.q = epsilon_0 * np.sqrt(1 - beta_2), 1 - beta_1 / beta_2
    options = {"beta_1": beta_1, "beta_2": beta_2, "epsilon_0": epsilon_0}
    rng = np.random.default_rng(seed)
    x = keras.Variable(rng.normal(0, 3, (8, D)), dtype="float64")
    optimizer = AdamHP(T, c0, variant=variant, spike_guard=False, **options)
    paper = Twin([], T, c0, variant, **options)
    zeros = np.zeros(x.shape)
    rows = [(value(x), zeros, zeros, zeros, zeros, zeros + 1, zeros, zeros + 1, zeros)]
    for s in range(1, T + 1):
        g = gradients(s, value(x), rows[-1][2], rng, run)
        apply(optimizer, [g], [x])
        m, v = (slot.value for slot in optimizer.storage.state.moments[0])
        scalars = (ops.convert_to_tensor(float(y), "float64") for y in (optimizer.learning_rate, s))
        at = rule.coefficients(optimizer.constants, *scalars)
        paper.s = s
        shipped = rule.denominator(at, m, v), at.step_size, at.epsilon
        rows.append([value(y) + zeros for y in (x, g, m, v, *shipped, *paper.corrected(paper.eta))])
    names = ["x", "g", "m", "v", "b", "eta", "epsilon_s", "paper_eta", "paper_epsilon"]
    vars(run).update(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    run.s = np.arange(T + 1)[:, None, None]
    return run


def at_most(left, right):
    assert np.all(left <= right * ROUNDING + 1e-300)


def heavy_ball_form(run):
    """(4), with η_s and ε_s as the paper defines them."""
    b = np.sqrt(run.v) + run.paper_epsilon
    moves = np.diff(run.x, axis=0, prepend=run.x[:1])
    ratio = run.paper_eta[1:] * b[:-1] / (run.paper_eta[:-1] * b[1:])
    pull = run.paper_eta[1:] * (1 - run.beta_1) * run.g[1:] / b[1:]
    np.testing.assert_allclose(
        moves[1:], run.beta_1 * ratio * moves[:-1] - pull, rtol=1e-8, atol=1e-12
    )


def lemma_5(run):
    """With α = g, the sums ζ, γ and θ are m, m̂ and v up to constants."""
    zeta, theta, small = run.m[1:] / (1 - run.beta_1), run.v[1:] / (1 - run.beta_2), 1e-3
    gamma = zeta / (1 - run.beta_1 ** run.s[1:])
    bound = (np.log1p(theta / small) - run.s[1:] * np.log(run.beta_2)) / (1 - run.beta_1) / run.q
    at_most(np.cumsum(zeta**2 / (small + theta), axis=0), bound)
    at_most(np.cumsum(gamma**2 / (small + theta), axis=0), bound / (1 - run.beta_1))


def lemma_8_moments(run):
    factor = (1 - run.beta_1) * (1 - run.beta_1**run.s) / ((1 - run.beta_2) * run.q)
    at_most(run.m**2, factor * run.v)


def step_bound(run):
    """(52)."""
    at_most(np.abs(np.diff(run.x, axis=0)), run.c0 / np.sqrt(run.q))


def ratio_bounds(run):
    """(33) to (35), and the tight upper bounds."""
    of_eta, of_b = run.eta[2:] / run.eta[1:-1], run.b[1:-1] / run.b[2:]
    ratio = rule.momentum_ratio(run.eta[2:], run.b[2:], run.eta[1:-1], run.b[1:-1])
    at_most(of_eta, np.sqrt(1 + run.beta_2))
    at_most(of_b, 1 / np.sqrt(run.beta_2))
    at_most(np.abs(ratio - 1), max(1, np.sqrt(1 + 1 / run.beta_2) - 1))
    at_most(ratio, np.sqrt((run.variant == "vanilla") + 1 / run.beta_2))


def gradient_norm(x):
    return np.linalg.norm(true_gradient(x), axis=-1)


def lemma_8_gradients(run):
    norms = gradient_norm(run.x)
    at_most(norms, norms[0] + L * run.c0 * np.sqrt(D / run.q) * run.s[..., 0])


def lemma_9(run):
    lead = run.beta_1 / (1 - run.beta_1)
    y = run.x + lead * np.diff(run.x, axis=0, prepend=run.x[:1])
    at_most(gradient_norm(run.x), gradient_norm(y) + L * run.c0 * lead * np.sqrt(D / run.q))


def lemma_10(run):
    k = 1 + SIGMA1**2
    growth = (SIGMA0**2 + 2 * k * gradient_norm(run.x[0]) ** 2) * T + 2 * k * D * (
        L * run.c0
    ) ** 2 * T**3 / run.q
    bound = D * np.log((1 + 2 * growth / run.epsilon**2) / run.beta_2**T) / (1 - run.beta_2)
    g, m, b = run.g[1:], run.m[1:], run.b[1:]
    for numerator, denominator, factor in [
        (g, b, 1),
        (m, b, (1 - run.beta_1) / run.q),
        (m[:-1], b[1:], (1 - run.beta_1) / run.q / run.beta_2),
        (m / (1 - run.beta_1 ** run.s[1:]), b, 1 / run.q),
    ]:
        at_most(np.sum((numerator / denominator) ** 2, axis=(0, 2)), factor * bound)


def lemma_11(run):
    """Both sides are multiplied by a·b. The second part holds from s = 2."""
    g_sq, v, root = true_gradient(run.x[:-1]) ** 2, run.v[:-1], np.sqrt(1 - run.beta_2)
    noise_sq = SIGMA0**2 + SIGMA1**2 * g_sq
    a = np.sqrt(run.beta_2 * v + (1 - run.beta_2) * (noise_sq + g_sq)) + run.paper_epsilon[1:]
    at_most(np.abs(a - run.b[1:]), 2 * root * np.sqrt(noise_sq))
    bound = root * (np.sqrt(np.maximum(noise_sq + g_sq, v)) + run.epsilon)
    at_most(np.abs(a - run.b[:-1])[1:], bound[1:])


FOR_ANY_GRADIENTS = [heavy_ball_form, lemma_5, lemma_8_moments, step_bound, ratio_bounds]
FOR_AN_ORACLE = [lemma_8_gradients, lemma_9, lemma_10, lemma_11]


@pytest.mark.parametrize("variant", ["vanilla", "noise_adaptive"])
@pytest.mark.parametrize(
    ("seed", "betas"), list(enumerate([(0.9, 1 - 1 / T), (0.0, 0.3), (0.5, 0.999), (0.8, 0.81)]))
)
def test_the_lemmas_hold(float64, variant, seed, betas):
    for gradients, lemmas in [
        (any_gradients, FOR_ANY_GRADIENTS),
        (oracle_gradients, FOR_ANY_GRADIENTS + FOR_AN_ORACLE),
    ]:
        run = trajectory(gradients, variant, seed, *betas)
        for lemma in lemmas:
            lemma(run)


def test_the_adversarial_gradients_come_close_to_the_bounds(float64):
    run = trajectory(any_gradients, "vanilla", 0, 0.0, 0.3)
    assert np.abs(np.diff(run.x, axis=0)).max() > 0.99 * run.c0
    assert (run.eta[2] * run.b[1] / (run.eta[1] * run.b[2])).max() > 0.99 * np.sqrt(1 + 1 / 0.3)


@pytest.mark.parametrize("horizon", [2, 3, 11, 1e3, 1e9])
def test_lemma_13(horizon):
    assert 1 < -horizon * np.log1p(-AdamHP(horizon, beta_1=0).constants.one_minus_beta_2) <= 2


def v_correction(s):
    return ops.sqrt(rule.one_minus_power(1 / T, s))


MISTAKES = {
    "no correction of m": lambda at, s: at._replace(step_size=at.step_size * (1 - 0.9**s)),
    "no root in the correction of v": lambda at, s: at._replace(
        step_size=at.step_size * v_correction(s)
    ),
    "the correction of v inverted": lambda at, s: at._replace(
        step_size=at.step_size / v_correction(s) ** 2
    ),
    "ε not corrected": lambda at, s: at._replace(epsilon=at.epsilon / v_correction(s)),
    "ε's correction inverted": lambda at, s: at._replace(epsilon=at.epsilon / v_correction(s) ** 2),
    "ε not scaled": lambda at, s: at._replace(epsilon=at.epsilon * T**0.5),
}


@pytest.mark.parametrize(
    ("mistake", "lemma"),
    [
        *[(mistake, heavy_ball_form) for mistake in MISTAKES],
        ("the correction of v inverted", step_bound),
        ("ε's correction inverted", ratio_bounds),
    ],
)
def test_a_mistake_in_the_rule_is_noticed(float64, monkeypatch, mistake, lemma):
    right = rule.coefficients
    monkeypatch.setattr(
        rule, "coefficients", lambda c, eta, s: MISTAKES[mistake](right(c, eta, s), s)
    )
    run = trajectory(any_gradients, "vanilla", 0, 0.9, 1 - 1 / T)
    with pytest.raises(AssertionError):
        lemma(run)
