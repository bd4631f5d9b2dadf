"""Plan what to measure, have the worker measure it, and return the results."""
