"""Measurements of one optimized model: time, operators, conversions, memory and error."""
