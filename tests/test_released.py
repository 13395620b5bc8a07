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
def test_a_stored_state_trains_on_to_the_same_weights(name):
    expected = np.load(FORMAT_1 / f"{name}.npz")
    assert_all_close(fit(opened(name), epochs=2).weights, expected.values())
