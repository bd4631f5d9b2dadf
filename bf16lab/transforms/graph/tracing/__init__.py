"""From a module to an FP32 graph."""
