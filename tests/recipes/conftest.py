import dataclasses

import numpy as np
import pytest

from recipes import resnet, transformer


@pytest.fixture
def text_file(tmp_path):
    words = np.random.default_rng(0).choice(["adam ", "Ωμέγα ", "梯度\n", "🙂 "], 900)
    (path := tmp_path / "words.txt").write_text("".join(words), "utf-8")
    return path


@pytest.fixture
def tiny_transformer(text_file, tmp_path):
    flags = {"data_path": str(text_file), "output_dir": str(tmp_path / "run"), "steps": 24}
    flags |= {"depth": 1, "width": 32, "batch_size": 4, "checkpoint_every": 8}
    return dataclasses.replace(transformer.PRESETS["quick"].with_flags(flags), dropout=0.1)


@pytest.fixture
def tiny_resnet(tmp_path):
    flags = {"output_dir": str(tmp_path / "run"), "steps": 40, "width": 8, "batch_size": 64}
    return resnet.PRESETS["quick"].with_flags(flags)
