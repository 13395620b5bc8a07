"""Trains every workload with every optimizer, prints the tables and draws the curves.

Curves that the folder has already are kept, so a run can be resumed.
"""

import argparse
import multiprocessing
import os
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("words", nargs="*", help="keeps the workloads whose names contain one")
    parser.add_argument(
        "--output_dir", type=Path, default=time.strftime("runs/training-%y%m%d-%H%M%S")
    )
    arguments = parser.parse_args()
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")
    from benchmarks.training import report
    from benchmarks.training.rivals import train
    from benchmarks.training.workloads import WORKLOADS

    names = [name for name in WORKLOADS if any(w in name for w in arguments.words or [""])]
    if not names:
        parser.error(f"The workloads are: {'; '.join(WORKLOADS)}")
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        found = pool.starmap(train, [(name, arguments.output_dir) for name in names], chunksize=1)
    results = dict(zip(names, found, strict=True))
    report.print_tables(results)
    report.draw(results).savefig(picture := arguments.output_dir / "curves.png", dpi=80)
    print(f"\nThe curves are in {picture}")


if __name__ == "__main__":
    main()
