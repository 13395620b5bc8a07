"""What the monitor's tests share: data, and the true values for a linear model."""

import functools

import keras
import numpy as np
import pytest
from support import (
    linear_gradient,
    regression,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from twin import Twin

from adam_hp_tf import ConvergenceMonitor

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


class Fixed(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return X[BATCHES[i]], Y[BATCHES[i]]
