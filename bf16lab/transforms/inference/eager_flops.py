"""Count the FLOPs of the layers that run eagerly in a model that should run as graphs."""

from typing import Any

from torch import Tensor, nn

from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.report import Optimization

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def counting_flops(module: nn.Module, forward: Forward, report: Optimization) -> Forward:
    """`forward`, which adds to the report's FLOPs if the module has no children and multiplies by its weights."""
    attends = isinstance(module, nn.MultiheadAttention)
    if isinstance(module, _NO_PRODUCTS) or not (attends or next(module.children(), None) is None):
        return forward
    weights = [
        weight for weight in module.parameters() if not nn.parameter.is_lazy(weight) and weight.ndim > 1
    ]
    elements = sum(weight.numel() for weight in weights)
    if not elements:
        return forward
    by_pixel = elements // weights[0].shape[0]

    def counted(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        x = args[0] if args else next(iter(kwargs.values()), None)
        pixels = output if isinstance(module, _CONVS) else x
        if isinstance(module, (*_CONVS, *_TRANSPOSED)) and isinstance(pixels, Tensor):
            report.flops += 2 * pixels.numel() * by_pixel
        elif isinstance(x, Tensor) and not x.is_nested:
            report.flops += 2 * x.shape[:-1].numel() * elements
        return output

    return counted
