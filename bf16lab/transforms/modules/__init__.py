"""Copy a module tree, notice that it changed, and cross its boundary."""
