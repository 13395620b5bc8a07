"""The weights that a run starts from, if not random: `--pretrained` or `--init_from`."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from ..config import Config, RecipeError
from ..data.images import Images
from .finished import config_of, open_run

SHAPE = "depth", "width", "pool_stem"
HABITS = "preset", "image_size", "context", "dropout"
MOST_FOR_THE_HEAD = 2000  # images


class Start(NamedTuple):
    weights: dict[str, list[np.ndarray]]  # by the layer's name
    labels: Any = ()
    image_size: int | None = None

    @property
    def is_timm(self) -> bool:
        return "conv1" in self.weights


def inherited(recipe: str, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, and what they leave to the run in `--init_from`: its model, and its data."""
    earlier = config_of(flags["init_from"], "--init_from", recipe)
    for name in flags.keys() & SHAPE:
        if flags[name] != earlier[name]:
            raise RecipeError(f"--{name} is {earlier[name]} in --init_from, and cannot change.")
    names = [*SHAPE, *HABITS]
    if not flags.keys() & {"dataset", "data_path"}:
        names += ["dataset", "data_dir", "data_path", "flip"]
    return {name: earlier[name] for name in names if earlier.get(name) is not None} | flags


def start_of(config: Config) -> Start | None:
    if config.init_from:
        return _of_run(config.init_from, config.recipe)
    return _of_timm(config.pretrained) if config.pretrained else None


@functools.lru_cache(maxsize=1)
def _of_run(location: str, recipe: str) -> Start:
    model, labels, _ = open_run(location, "--init_from", recipe)
    weights = {layer.name: layer.get_weights() for layer in model.layers if layer.weights}
    return Start(weights, labels, model.input_shape[1])


@functools.lru_cache(maxsize=1)
def _of_timm(name: str) -> Start:
    import huggingface_hub
    import safetensors.numpy

    path = Path(name, "model.safetensors") if Path(name).is_dir() else Path(name)
    try:
        if not path.exists() and path.suffix != ".safetensors":
            path = Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
        saved = safetensors.numpy.load_file(path)
    except Exception as error:  # of the hub, its transport or the format
        reason = str(error).strip().partition("\n")[0]
        raise RecipeError(f"--pretrained={name} could not be loaded: {reason}") from None
    weights = {}
    for key, array in saved.items():
        stem, _, kind = key.rpartition(".")
        if kind == "weight" and array.ndim == 4:
            weights[stem.replace(".", "_")] = [array.transpose(2, 3, 1, 0)]
        elif kind == "running_mean":
            parts = "weight", "bias", "running_mean", "running_var"
            weights[stem.replace(".", "_")] = [saved[f"{stem}.{part}"] for part in parts]
    if not {"conv1", "bn1", "layer1_0_conv1"} <= weights.keys():
        raise RecipeError(f"--pretrained={name} is not a plain ResNet with timm's names of layers.")
    return Start(weights)


def assign(model: keras.Model, start: Start, data: Any, config: Config) -> None:
    """What belongs to a class or a character moves to its new place, and new ones stay random."""
    old_places = {label: i for i, label in enumerate(start.labels)}
    new = [i for i, label in enumerate(data.labels) if label in old_places]
    old = [old_places[data.labels[i]] for i in new]
    unused = start.weights.keys() - {layer.name for layer in model.layers}
    for layer in (layer for layer in model.layers if layer.weights):
        arrays, given = layer.get_weights(), start.weights.get(layer.name, [])
        if layer.name == "logits":
            for array, earlier in zip(arrays, given, strict=False):
                array[..., new] = earlier[..., old]
        elif layer.name == "embedding":
            arrays[0][[*new, -1]] = given[0][[*old, -1]]
        elif layer.name == "stem" and arrays[0].shape[2] != given[0].shape[2]:  # grey and colour
            arrays[0][:] = given[0].sum(axis=2, keepdims=True) / arrays[0].shape[2]
        elif not unused and [x.shape for x in given] == [x.shape for x in arrays]:
            arrays = given
        else:
            source = (
                f"--init_from={config.init_from}"
                if config.init_from
                else f"--pretrained={config.pretrained}"
            )
            raise RecipeError(
                f"{source} has another design, at the layer {min(unused, default=layer.name)}."
            )
        layer.set_weights(arrays)
    if isinstance(data, Images) and len(new) < len(data.labels):
        _fit_head(model, data)


def _fit_head(model: keras.Model, data: Images) -> None:
    """A random last layer would send large, useless gradients into the trained ones."""
    from sklearn.linear_model import LogisticRegression

    head = model.get_layer("logits")
    rows = np.sort(np.random.default_rng(0).permutation(data.train)[:MOST_FOR_THE_HEAD])
    if len(present := np.unique(data.classes[rows])) < 2:
        return
    body = keras.Model(model.input, head.input)
    x = np.float64(body.predict(data.pixels[rows].astype("float32"), verbose=0))
    middle, spread = x.mean(axis=0), np.sqrt(x.var(axis=0).mean())
    fitted = LogisticRegression(alpha=30, max_iter=300).fit(
        (x - middle) / spread, data.classes[rows]
    )
    kernel, bias = (np.zeros_like(array) for array in head.get_weights())
    columns = present[-len(fitted.coef_) :]  # two classes get one logit, that of the second
    kernel[:, columns] = fitted.coef_.T / spread
    bias[columns] = fitted.intercept_ - middle @ kernel[:, columns]
    head.set_weights([kernel, bias])
