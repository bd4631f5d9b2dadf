"""`nn.TransformerEncoder` blanks padded positions, but only on its fast path, which autocast and tracing leave."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.modules.installing import install


def blank_padding(model: nn.Module) -> None:
    """Make each encoder in `model` give at padded positions what its fast path would."""
    for module in model.modules():
        if (
            type(module) is nn.TransformerEncoder
            and module.use_nested_tensor
            and "forward" not in vars(module)
        ):
            install(module, "forward", partial(_blanked, module, module.forward))


def _blanked(
    module: nn.TransformerEncoder,
    forward: Forward,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    output = forward(src, mask, src_key_padding_mask, is_causal)
    if mask is not None or src_key_padding_mask is None or src.ndim != 3:
        return output
    padded = src_key_padding_mask != 0
    only_at_the_end = ~(padded[:, :-1] & ~padded[:, 1:]).any()
    blank = output.new_zeros(output.shape[-1])
    blank = blank if module.norm is None else module.norm(blank).to(output.dtype)
    return torch.where((padded & only_at_the_end)[..., None], blank, output)
