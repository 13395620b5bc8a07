import doctest
import re

import keras
import pytest
from support import ROOT, mlp, only_on, regression

from adam_hp_tf import optimizer, theory
from recipes import resnet, transformer
from recipes.run import training

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@only_on("tensorflow")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.chdir(tmp_path)
    if page.name == "recipes.md":
        for name, recipe in [("digits", resnet), ("text", transformer)]:
            flags = {"steps": 11, "width": 32, "monitor_every": 0, "eval_every": 11}
            training.train(
                recipe.PRESETS["quick"].with_flags(flags | {"output_dir": f"runs/{name}"})
            )
    train = tf.data.Dataset.from_tensor_slices(regression()).batch(8)
    names = {"keras": keras, "model": mlp(), "train": train, "epochs": 3}
    for example in examples(page):
        exec(example.replace("adam_hp_recipes", "recipes"), names)


@pytest.mark.parametrize("module", [optimizer, theory])
def test_the_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@only_on("tensorflow")
def test_the_paper_page_names_code_and_tests_that_exist():
    page = (ROOT / "docs/paper.md").read_text("utf-8")
    references = re.findall(r"`(\w+\.py):(\w+)`", page)
    sources = {
        p.name: p for f in ("adam_hp_tf", "recipes", "tests") for p in (ROOT / f).rglob("*.py")
    }
    assert references
    for file, name in references:
        assert re.search(rf"(def|class) {name}\b", sources[file].read_text("utf-8")), name
