"""Experiments of many runs: the sweep, and the paper's rates."""
