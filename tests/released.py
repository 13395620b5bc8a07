"""The programs behind `fixtures/format_1`, and how a released version writes such a folder.

With that version installed: `python tests/released.py tests/fixtures/format_N`. Beside each
stored state lies an .npz of the weights that the same version reached two epochs later.
"""

import contextlib
import gzip
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers
from keras.initializers import Constant
from support import fit, mlp

from adam_hp_tf import AdamHP

FORMAT_1 = Path(__file__).parent / "fixtures/format_1"
TEXT = "".join(f"{n} squared is {n * n}.\n" for n in range(40))
PROMPT = np.array([[ord(c) for c in "12 squared is 14"]])
RUN = ["--data_path=text.txt", "--depth=1", "--width=32", "--batch_size=4", "--steps=12"]


def busy():
    """Has every kind of state, and is between two updates after an epoch of `fit`."""
    optimizer = AdamHP(
        1e7, learning_rate=0.05, weight_decay=0.5, use_ema=True, gradient_accumulation_steps=3
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def scaled():
    inner = AdamHP(40, schedule="cosine", name="inner")
    return keras.optimizers.LossScaleOptimizer(inner, 4.0, dynamic_growth_steps=3, name="scaled")


def several():
    by_path = keras.optimizers.OptimizerMap(AdamHP(40, 0.1))
    by_path[".*hidden.*"] = AdamHP(80, 0.2)
    return keras.optimizers.MultiOptimizer(by_path)


def wide():
    """Has one large variable and two packs. Its equal columns make a small file."""
    stack = [
        layers.Dense(units, "tanh", name=f"layer_{i}", kernel_initializer=Constant(1 / inputs))
        for i, (inputs, units) in enumerate([(3, 6000), (6000, 2), (2, 6000), (6000, 1)])
    ]
    model = keras.Sequential([keras.Input((3,)), *stack], name="wide")
    model.compile(AdamHP(100, 0.001, name="optimizer"), "mse")
    return model


FILES = {
    "plain.keras": lambda: mlp(AdamHP(40)),
    "scaled.keras": lambda: mlp(scaled()),
    "busy.keras": lambda: mlp(busy()),
    "busy.weights.h5": lambda: mlp(busy()),
    "scaled.weights.h5": lambda: mlp(scaled()),
    "several.weights.h5": lambda: mlp(several()),
    "checkpoint": lambda: mlp(busy()),
    "tree.json.gz": wide,
}


def checkpoint(model):
    import tensorflow as tf

    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def write_states(folder):
    for name, make in FILES.items():
        model, path = fit(make()), folder / name
        if name == "checkpoint":
            checkpoint(model).write(path)
        elif name == "tree.json.gz":
            tree = model.get_state_tree(value_format="numpy_array")
            path.write_bytes(gzip.compress(json.dumps(tree, default=lambda x: x.tolist()).encode()))
        else:
            (model.save if name.endswith(".keras") else model.save_weights)(path)
        np.savez_compressed(f"{path}.npz", *fit(model, epochs=2).get_weights())


def write_run(folder):
    """A run that Ctrl-C stopped halfway, and the model of the same run left alone."""
    from adam_hp_recipes import transformer

    def run(name):
        sys.argv[1:] = [*RUN, f"--output_dir={name}"]
        transformer.main()

    def interrupt_halfway(self, current, *_, **__):
        if current == 5:
            signal.raise_signal(signal.SIGINT)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("text.txt").write_text(TEXT)
        run("whole")
        keras.utils.Progbar.update = interrupt_halfway
        with contextlib.suppress(SystemExit):
            run("run")
        shutil.copytree("run", folder / "run")
        shutil.copy("whole/model.keras", folder / "transformer.keras")
    model = keras.saving.load_model(folder / "transformer.keras")
    np.savez_compressed(folder / "transformer.keras.npz", model(PROMPT))
    for i, path in enumerate(sorted(folder.rglob("*tfevents*"))):
        rename_events(path, f"events.out.tfevents.{i}")


def rename_events(path, name):
    """TensorBoard puts the host's name into a file's, and the checkpoint lists the files."""
    saved = path.parents[1] / "checkpoint.npz"
    arrays = dict(np.load(saved))
    np.savez(saved, **arrays | {"progress": arrays["progress"].item().replace(path.name, name)})
    path.rename(path.with_name(name))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    write_states(target)
    write_run(target)
