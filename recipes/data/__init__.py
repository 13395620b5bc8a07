"""Loads the data of a run, and serves it in batches."""
