"""ConvergenceMonitor and its parts."""
