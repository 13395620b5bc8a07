"""How well each optimizer trains with nothing tuned: `python -m benchmarks.training`."""
