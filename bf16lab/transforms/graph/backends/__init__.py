"""The back ends. A graph goes to the first one that serves it."""

from bf16lab.transforms.graph.backend import Backend
from bf16lab.transforms.graph.backends.cuda import Cuda
from bf16lab.transforms.graph.backends.generated import Generated
from bf16lab.transforms.graph.backends.onednn import OneDnn

BACKENDS: list[Backend] = [
    Cuda(),
    Generated(),
    OneDnn(),
]
