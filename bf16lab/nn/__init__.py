"""The operators of DLRM-style recommenders, as trainable modules."""

from bf16lab.nn.embedding import MergedEmbedding, MergedEmbeddingBag
from bf16lab.nn.interaction import DotInteraction

__all__ = ["DotInteraction", "MergedEmbedding", "MergedEmbeddingBag"]
