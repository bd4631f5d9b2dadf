"""The portable rewrites, which suit every back end. Each matches graph structure and edits the graph in place.

To add one, write a function like these, list it here, and give it its place in `recipe.PASS_NAMES`.
"""

from collections.abc import Callable

from torch.fx import Graph

from bf16lab.transforms.graph.passes.embeddings import dot_interaction, merge_embeddings
from bf16lab.transforms.graph.passes.folding import fold_batch_norm, fold_constants
from bf16lab.transforms.graph.passes.heads import rotary, share_heads
from bf16lab.transforms.graph.passes.linears import merge_linears
from bf16lab.transforms.graph.passes.repeats import share_repeats

PASSES: dict[str, Callable[[Graph], None]] = {
    rewrite.__name__: rewrite
    for rewrite in (
        fold_constants,
        fold_batch_norm,
        merge_linears,
        merge_embeddings,
        dot_interaction,
        rotary,
        share_heads,
        share_repeats,
    )
}
