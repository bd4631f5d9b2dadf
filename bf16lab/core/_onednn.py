"""The fused, weight-prepacked oneDNN operators inside PyTorch. They are private, so only this module names them."""

import platform
from typing import Any

import torch

_ops = torch.ops.mkldnn
_NAMES = {
    "conv": ("_convolution_pointwise", "default"),
    "conv_add": ("_convolution_pointwise", "binary"),
    "conv_add_": ("_convolution_pointwise_", "binary"),
    "linear": ("_linear_pointwise", "default"),
    "linear_add": ("_linear_pointwise", "binary"),
    "pack_conv": ("_reorder_convolution_weight", "default"),
    "pack_linear": ("_reorder_linear_weight", "default"),
}


def operator(name: str) -> Any:
    packet, overload = _NAMES[name]
    return getattr(getattr(_ops, packet), overload)


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the fused operators cannot run on such tensors here, or None if they can."""
    if device.type != "cpu":
        return "oneDNN's fused operators run on CPUs only"
    present = torch.backends.mkldnn.is_available() and all(hasattr(_ops, op) for op, _ in _NAMES.values())
    if not present or platform.machine().lower() not in ("x86_64", "amd64"):
        return "this build of PyTorch lacks oneDNN's fused x86 operators"
    if not has_kernels(dtype):
        return f"oneDNN has no {str(dtype).removeprefix('torch.')} kernels for this CPU"
    return None


def has_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN accepts the dtype on this CPU. It may still be emulating it."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(_ops._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(_ops._is_mkldnn_fp16_supported())
    return dtype == torch.float32


def packed_bytes(tensor: torch.Tensor) -> int:
    return int(_ops._nbytes(tensor))
