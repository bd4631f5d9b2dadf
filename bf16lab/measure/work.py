"""What kind of work an operator is, and how much: FLOPs and bytes, from its input shapes."""

import math
import re
from collections.abc import Iterator, Sequence

from bf16lab.measure.events import Event, Input

_KINDS = {
    "attention": r"attention|transformer_encoder",
    "conv": r"conv(?!ert)",
    "matmul": r"linear$|^linear|matmul|^(add|badd|addb)?b?mm$|einsum|tensordot|lstm|gru|rnn",
    "norm": r"_norm|^norm",
    "embedding": r"embedding",
    "pooling": r"pool",
    "activation": r"relu|threshold|gelu|silu|sigmoid|tanh|softmax|swish|^elu|mish",
    "data movement": r"^(cat|stack|index|gather|scatter|copy|clone|repeat|pad|constant_pad|roll|flip)",
    "view": r"^(view|reshape|flatten|unflatten|transpose|t$|permute|(un)?squeeze|select|slice|split|chunk|expand"
    r"|unbind|narrow|alias|detach|as_strided|contiguous|to$|dropout|empty|item|reinterpret)",
}
_MATMULS = ("mm", "addmm", "bmm", "baddbmm")


def plain_name(name: str) -> str:
    """ "aten::relu_" is "relu", and "mkldnn::_linear_pointwise" is "linear"."""
    name = name.rpartition("::")[2].strip("_")
    return {"convolution_pointwise": "conv", "linear_pointwise": "linear", "mkl_linear": "linear"}.get(
        name, name
    )


def kernel_name(name: str) -> str:
    """Inductor's "cpp_fused_add_native_layer_norm_3" is "fused add_layer_norm"."""
    name = re.sub(r"^cpp_fused_*|_?\d+$|native_", "", name).replace("_to_copy", "cast").replace("__", "_")
    return f"fused {name.strip('_') or 'copy'}"


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "elementwise")


def kind_of_fused(names: Sequence[str]) -> str:
    """The kind of the weightiest of the operators that one kernel does."""
    kinds = {kind_of(name) for name in names}
    return next((kind for kind in _KINDS if kind in kinds and kind != "view"), "elementwise")


def innermost(event: Event) -> Event:
    """Under autocast an operator calls itself with the converted arguments."""
    inner = next((child for child in reversed(event.children) if child.name == event.name), None)
    return innermost(inner) if inner else event


def dtype_that_ran(event: Event, kind: str) -> str:
    if kind in ("matmul", "conv", "attention"):
        event = next(_kernels(event), event)
    dtypes = {tensor.dtype for tensor in event.tensors if tensor.shape and tensor.dtype}
    if kind == "norm" and event.tensors:
        return event.tensors[0].dtype  # Its weights may be wider than its input.
    return next(
        (name for name in ("fp64", "fp32", "bf16", "fp16") if name in dtypes), min(dtypes, default="")
    )


def _kernels(event: Event) -> Iterator[Event]:
    """The outermost events, from `event` down, whose arithmetic follows from their shapes."""
    event = innermost(event)
    if _arithmetic(event):
        yield event
    else:
        for child in event.children:
            yield from _kernels(child)


def _arithmetic(event: Event) -> tuple[int, int] | None:
    """Multiply-adds, and the number of elements in the result."""
    name, shapes = plain_name(event.name), [tensor.shape for tensor in event.tensors]
    if name in _MATMULS and len(shapes) >= 2:
        a, b = shapes[-2:]
        return math.prod(a) * b[-1], math.prod(a[:-1]) * b[-1]
    if name == "linear" and len(shapes) >= 2:
        weight = [shape for shape in shapes[1:] if len(shape) == 2][-1:]
        return (
            (math.prod(shapes[0]) * weight[0][0], math.prod(shapes[0][:-1]) * weight[0][0])
            if weight
            else None
        )
    if name == "scaled_dot_product_attention" and len(shapes) >= 3:
        query, key, value = shapes[:3]
        rows = math.prod(query[:-1])
        return rows * key[-2] * (query[-1] + value[-1]), rows * value[-1]
    if name == "convolution_backward" and len(shapes) >= 3:
        *options, wanted = event.details["Concrete Inputs"]
        results = [
            shape for shape, flag in zip(shapes[1:3], wanted.split(","), strict=False) if "True" in flag
        ]
        products = math.prod(shapes["True" in options]) * math.prod(shapes[2][1:])
        return products * len(results), sum(map(math.prod, results))
    if name in ("convolution", "conv") and len(event.literals) >= 3:
        return _conv_arithmetic(event, shapes)
    return None


def _conv_arithmetic(event: Event, shapes: list[tuple[int, ...]]) -> tuple[int, int]:
    stride, padding, dilation = event.literals[:3]
    big = [shape for shape in shapes if len(shape) > 2]
    x, weight = big[0], big[-1]
    if event.name.startswith("mkldnn::"):
        stride, padding = padding, stride
        x = big[1] if event.name.endswith("_") else x  # The in-place form takes the residual first.
    elif "True" in event.details["Concrete Inputs"]:  # Transposed: each input element meets each tap.
        return math.prod(x) * math.prod(weight[1:]), math.prod(x) // x[1] * weight[1] * math.prod(stride)
    axes = zip(x[2:], weight[2:], *(values * len(x) for values in (stride, padding, dilation)), strict=False)
    outputs = x[0] * weight[0] * math.prod((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
    return outputs * math.prod(weight[1:]), outputs


def size_in_bytes(tensor: Input) -> int:
    return math.prod(tensor.shape) * tensor.itemsize


def amounts(event: Event, kind: str) -> tuple[int, int]:
    """FLOPs, for matmuls, convs and attention only, and the least bytes that must be read and written."""
    tensors = innermost(event).tensors
    if kind == "view" or not tensors:
        return 0, 0
    if kind == "embedding" and len(tensors) > 1:
        return 0, 2 * math.prod(tensors[1].shape) * tensors[0].shape[-1] * tensors[0].itemsize
    flops = moved = 0
    for kernel in _kernels(event):
        products, results = _arithmetic(kernel) or (0, 0)
        inputs = kernel.tensors
        flops += 2 * products
        moved += sum(map(size_in_bytes, inputs)) + results * inputs[0].itemsize
    sizes = list(map(size_in_bytes, tensors))
    return flops, moved or sum(sizes) + (sum(sizes) if kind == "data movement" else max(sizes))
