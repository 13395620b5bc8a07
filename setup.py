import re
from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="adam-hp-tf",
    version=re.findall(r'__version__ = "(.+)"', Path("adam_hp_tf/__init__.py").read_text("utf-8"))[
        0
    ],
    description="Adam with β₂ = 1 − 1/T for Keras, compiled with XLA, and a convergence monitor",
    long_description=Path("README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["adam_hp_tf*"]),
        "adam_hp_recipes",
        *(f"adam_hp_recipes.{name}" for name in find_packages("recipes")),
    ],
    package_dir={"adam_hp_tf": "adam_hp_tf", "adam_hp_recipes": "recipes"},
    package_data={"": ["py.typed"]},
    # `.ci/run` tests these lower bounds, which it reads from here.
    install_requires=[
        "absl-py>=2.1.0",
        "importlib_resources>=6.4.0",  # TFDS needs it and does not say so
        "keras>=3.12.0",
        "matplotlib>=3.9.0",
        "numpy>=2.1.0",
        "pillow>=11.3.0",
        "scikit-learn>=1.5.0",
        "tensorboard>=2.22.0",
        "tensorflow>=2.22.1",
        "tensorflow-datasets>=4.9.10",
    ],
    extras_require={"dev": ["jax>=0.10.2", "mypy", "optax", "playwright", "pytest", "ruff"]},
    entry_points={
        "console_scripts": [
            f"adam-hp-{name} = adam_hp_recipes.{name}:main"
            for name in ("resnet", "transformer", "sweep", "rates")
        ]
    },
)
