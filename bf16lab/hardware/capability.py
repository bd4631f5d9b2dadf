"""Which precisions a device computes in natively, judged without running anything."""

import os
from typing import Literal

import torch

from bf16lab.core import _onednn
from bf16lab.core.messages import unknown
from bf16lab.core.modes import LOW_DTYPES

Support = Literal["native", "emulated", "unsupported"]
PRECISIONS = ("bf16", "fp16", "tf32")

# The CPU flags that make a format native, each with the oneDNN instruction-set caps that still allow it.
_NATIVE_FLAGS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_CAPS_WITHOUT: dict[str, tuple[str, ...]] = {
    "bf16": ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI"),
}
_CAPS_WITHOUT["fp16"] = (*_CAPS_WITHOUT["bf16"], "AVX512_CORE_BF16")
#: How the names of AMD's GPUs begin: BF16 came with CDNA and RDNA 3, and TF32 with CDNA 3.
_AMD_NATIVE = {"bf16": ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"), "tf32": ("gfx94", "gfx95")}


def isa_cap() -> str | None:
    """The instruction set that the environment limits oneDNN to."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")
    return cap.upper() if cap else None


def support(precision: str, device: str | torch.device = "cpu") -> Support:
    """Tell whether a device computes in a precision itself. PyTorch's own flags also say yes to emulation.

    Args:
        precision: "fp32", "bf16", "fp16" or "tf32".
        device: "cpu" or a CUDA device.

    Returns:
        "native", "emulated" or "unsupported". Nothing is supported on a device that is absent.
    """
    if precision == "fp32":
        return "native"
    if precision not in PRECISIONS:
        raise unknown("precision", precision, ("fp32", *PRECISIONS))
    device = torch.device(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return "unsupported"
        if torch.version.hip:
            return _amd_support(precision, amd_architecture(device))
        capability = torch.cuda.get_device_capability(device)
        if capability >= ((5, 3) if precision == "fp16" else (8, 0)):
            return "native"
        return "unsupported" if precision == "tf32" else "emulated"
    if device.type != "cpu" or precision == "tf32":
        return "unsupported"
    if "fp16_arith" in native_flags(precision):
        return "native"  # On Arm, PyTorch has FP16 kernels of its own, and never asks oneDNN for any.
    native = native_flags(precision) and isa_cap() not in _CAPS_WITHOUT[precision]
    return "native" if native and _onednn.has_kernels(LOW_DTYPES[precision]) else "emulated"


def amd_architecture(device: torch.device) -> str:
    """Such as "gfx90a". The capability numbers that ROCm reports are not NVIDIA's."""
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]


def _amd_support(precision: str, architecture: str) -> Support:
    if precision == "fp16" or architecture.startswith(_AMD_NATIVE[precision]):
        return "native"
    return "unsupported" if precision == "tf32" else "emulated"


def native_flags(precision: str) -> list[str]:
    """Those of this CPU's flags that stand for arithmetic in the precision."""
    flags = torch.cpu.get_capabilities()
    return [flag for flag in _NATIVE_FLAGS.get(precision, ()) if flags.get(flag)]
