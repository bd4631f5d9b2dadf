"""From a proved FP32 graph to a program of PyTorch calls, for the back ends that run on those."""
