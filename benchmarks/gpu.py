"""The checks that need a GPU, on the JAX backend: `python -m benchmarks.gpu`.

It needs CUDA builds of JAX and PyTorch. Arguments, such as --data_path=input.txt on a
machine with no network, go to the Transformer recipe.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SHAPES: list[tuple[int, ...]] = [(8192, 8192)] * 4
TIMED = ["ResNet50", "GPT, 6 × 384", "BERT, 4 × 512"]
LEAST_SHARE = 0.85
NANOGPT = 1.4697  # its best validation loss, where ours is the last


def bandwidth_share(device: str = "cuda") -> float:
    """The update's 28 bytes a parameter, against a pass that reads and writes 4."""
    import torch

    from benchmarks import timing, updates

    parameters = sum(map(math.prod, SHAPES))
    block = torch.ones(7 * parameters // 2, device=device)  # as many bytes in all
    wait = torch.get_device_module(device).synchronize
    times = timing.interleaved(
        {
            "memory": lambda: (block.neg_(), wait()),
            "AdamHP": updates.on_jax(lambda: updates.ours(spike_guard=False), SHAPES, "xla"),
            "AdamHP with its guard": updates.on_jax(updates.ours, SHAPES, "xla"),
            "Keras Adam": updates.on_jax(updates.theirs, SHAPES, "xla"),
            "PyTorch fused Adam": updates.torch_fused_adam(SHAPES, device),
        }
    )
    timing.print_header("Bandwidth", ["", "GB/s", "share of the memory's"])
    for name, seconds in times.items():
        share = timing.with_spread(timing.speedups(times, name, "memory"))
        timing.print_row([name, f"{28e-9 * parameters / statistics.median(seconds):.0f}", share])
    return statistics.median(timing.speedups(times, "AdamHP", "memory"))


def main(recipe_flags: list[str]) -> None:
    os.environ.update(
        KERAS_BACKEND="jax", JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # the tests compare with float64
    if subprocess.run(
        [sys.executable, "-c", "import jax; jax.devices('cuda')"], capture_output=True
    ).returncode:
        sys.exit("JAX finds no GPU. Install it with: pip install 'jax[cuda13]'")
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/optimizer"]).returncode
    del os.environ["JAX_DEFAULT_MATMUL_PRECISION"]
    from benchmarks import fitting, speed

    share = bandwidth_share()
    speed.time_updates("jax", TIMED, "cuda")
    fitting.time_fit("jax", list(fitting.MODELS))
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--preset=shakespeare_gpu", f"--output_dir={folder}", *recipe_flags]
        subprocess.run([sys.executable, "-m", "recipes.transformer", *flags], check=True)
        loss = json.loads(Path(folder, "result.json").read_bytes())["val_loss"]
    print(f"The tests {'failed' if failed else 'passed'}.")
    print(f"The update reached {share:.0%} of the bandwidth; the aim is {LEAST_SHARE:.0%}.")
    print(f"shakespeare_gpu reached {loss:.4f}; nanoGPT publishes {NANOGPT}.")
    sys.exit(bool(failed) or share < LEAST_SHARE)


if __name__ == "__main__":
    main(sys.argv[1:])
