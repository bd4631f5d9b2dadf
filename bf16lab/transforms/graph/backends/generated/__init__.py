"""The back end that runs a graph on generated kernels."""
