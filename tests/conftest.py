import pytest
import torch

from bf16lab import enable_auto_mixed_precision
from bf16lab.core import _onednn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    enable_auto_mixed_precision(None)  # A test that fails with it on must not fail the later ones.


@pytest.fixture
def bf16_kernels(monkeypatch):
    """oneDNN's BF16 operators: the real ones where the CPU has them, and stand-ins elsewhere.

    A stand-in insists on one dtype throughout, as oneDNN does, then widens its arguments, runs the real
    FP32 kernel and rounds once. The graphs that BF16 machines run are thus tested on every x86 machine.
    """
    if reason := _onednn.why_unavailable(torch.device("cpu"), torch.float32):
        pytest.skip(reason)
    if _onednn.has_kernels(torch.bfloat16):
        return
    real = _onednn.operator

    def operator(name):
        def stand_in(*args):
            (dtype,) = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
            if dtype == torch.float32:
                return real(name)(*args)
            if name.startswith("pack"):
                return args[0].clone()
            wide = [arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args]
            if name.startswith("conv"):
                wide = [
                    a.contiguous(memory_format=_format(a)) if isinstance(a, torch.Tensor) else a for a in wide
                ]
            result = real(name)(*wide).to(dtype)
            return args[0].copy_(result) if name.endswith("_") else result

        stand_in.__name__ = name
        return stand_in

    monkeypatch.setattr(_onednn, "operator", operator)
    monkeypatch.setattr(_onednn, "has_kernels", lambda dtype: dtype != torch.float16)


def _format(tensor):
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.contiguous_format)
