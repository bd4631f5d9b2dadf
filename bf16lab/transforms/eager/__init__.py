"""Precision and layout for code that runs operator by operator."""

from bf16lab.transforms.eager.plan import Plan

__all__ = ["Plan"]
