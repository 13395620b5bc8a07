"""One training run: its model, devices, folder and report."""
