"""What a released version stored must open, and go on as that version did."""

import gzip
import json

import keras
import numpy as np
import pytest
import released
from released import FORMAT_1
from support import assert_all_close, fit, only_on


def opened(name):
    if name.endswith(".keras"):
        return keras.saving.load_model(FORMAT_1 / name)
    model = released.FILES[name]()
    model.optimizer.build(model.trainable_variables)
    if name == "checkpoint":
        released.checkpoint(model).read(str(FORMAT_1 / name)).assert_existing_objects_matched()
    elif name == "tree.json.gz":
        tree = json.loads(gzip.decompress((FORMAT_1 / name).read_bytes()))
        del tree["metrics_variables"]  # which a model has only once it has run
        model.set_state_tree(tree)
    else:
        model.load_weights(FORMAT_1 / name)
    return model


@pytest.mark.parametrize(
    "name",
    [
        "keras_3_12.keras",
        *(name for name in released.FILES if name != "checkpoint"),
        pytest.param("checkpoint", marks=only_on("tensorflow")),
    ],
)
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_stored_state_trains_on_to_the_same_weights(name):
    expected = np.load(FORMAT_1 / f"{name}.npz")
    assert_all_close(fit(opened(name), epochs=2).weights, expected.values())


@pytest.mark.parametrize("name", ["scaled.keras", "scaled.weights.h5"])
def test_the_loss_scale_is_kept(name):
    optimizer = opened(name).optimizer  # it began at 4, and doubled after three of four updates
    assert (float(optimizer.dynamic_scale), int(optimizer.step_counter)) == (8, 1)


def test_the_count_of_a_multi_optimizer_is_kept():
    assert int(opened("several.weights.h5").optimizer.iterations) == 4


def test_the_default_c0_of_that_time_is_kept():
    assert opened("plain.keras").optimizer.c0 == 0.1
