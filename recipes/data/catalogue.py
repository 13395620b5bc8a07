"""Datasets from TFDS."""

import contextlib
import io
from typing import Any

from ..config import Config, RecipeError


def prepare(config: Config) -> Any:
    """The builder of `--dataset`, downloaded if need be."""
    import tensorflow_datasets as tfds  # slow to import, and most runs do without it

    tfds.disable_progress_bar()
    if str(config.dataset).split("/")[0].split(":")[0] not in tfds.list_builders(
        with_community_datasets=False
    ):
        raise RecipeError(f"--dataset={config.dataset}: TFDS has no dataset of that name.")
    try:
        builder = tfds.builder(config.dataset, data_dir=config.data_dir)
        if not builder.is_prepared():
            print(f"Downloading {config.dataset} to {builder.data_dir}", flush=True)
        # Otherwise TFDS tries Google Cloud Storage first, and a metadata server to log in.
        options = tfds.download.DownloadConfig(try_download_gcs=False)
        with contextlib.redirect_stdout(io.StringIO()):
            builder.download_and_prepare(download_config=options)
    except Exception as error:  # each dataset's own code may raise anything
        raise RecipeError(f"--dataset={config.dataset} could not be prepared: {error}") from error
    if builder.info.splits and "train" not in builder.info.splits:
        raise RecipeError(f"--dataset={config.dataset} has no `train` split.")
    return builder


def examples(builder: Any, split: str) -> Any:
    return builder.as_dataset(split=split, shuffle_files=False).as_numpy_iterator()
