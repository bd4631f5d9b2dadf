"""How a rule says that it does not apply."""

from bf16lab.transforms.graph.shapes import UnknownSizeError


class UnsupportedError(Exception):
    """No kernel can do this node's work, so PyTorch will."""


UNSUPPORTED = (UnsupportedError, UnknownSizeError)


def require(condition: object) -> None:
    """Leave the node to PyTorch unless `condition` holds."""
    if not condition:
        raise UnsupportedError
