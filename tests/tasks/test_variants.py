import torch
from helpers import BF16, mlp

from bf16lab import Recipe, Workload
from bf16lab.tasks.calls import CallEvaluator


def test_prepared_variants_are_kept_within_a_bound(monkeypatch):
    monkeypatch.setattr("bf16lab.tasks.variants.MAX_VARIANTS", 3)
    variants = CallEvaluator(Workload(mlp(), torch.randn(3, 16))).variants
    first = variants[BF16]
    assert variants[BF16] is first
    for keep in "012":
        variants[Recipe(precision="bf16", keep_fp32=keep)]
    assert [recipe.label for recipe in variants.kept] == ["fp32", "bf16 keep=1", "bf16 keep=2"]
