"""Real weights and real inputs, from the Hugging Face hub. No pass was written for any of these classes."""

from dataclasses import replace

import pytest
import torch
from helpers import BF16, BF16_GRAPH, GRAPH, dispatched, distance, needs_onednn

from bf16lab import Recipe, compare, load_workload, optimize, tune

pytestmark = [pytest.mark.hub, needs_onednn]


def load(name, **options):
    try:
        return load_workload(name, **options)
    except OSError as error:
        if "Could not get" not in str(error):
            raise
        pytest.skip(str(error))


def test_timms_resnet50_recognises_a_photo(bf16_kernels):
    workload = load("resnet50", pretrained=True)
    assert not workload.random_weights
    with torch.no_grad():
        logits = workload.model(*workload.args)
        # This checkpoint holds the same weights, and runs in transformers' own implementation.
        assert distance(load("hf:microsoft/resnet-50").model(*workload.args).logits, logits) < 1e-5
    palace = 698  # ImageNet's class for the building in the first sample photo.
    assert (
        logits.argmax()
        == optimize(workload.model, workload.args, BF16_GRAPH)(*workload.args).argmax()
        == palace
    )


TEXT = {"linear_activation": 12, "linear_add": 24}
EXPECTED = {
    "google-bert/bert-base-uncased": TEXT | {"merge_linears": 12},
    "google/vit-base-patch16-224": TEXT | {"merge_linears": 12},
    "openai-community/gpt2": TEXT,
    "microsoft/resnet-50": {"fold_batch_norm": 53, "conv_add": 16, "conv_activation": 49},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] if "base" in name else []) for name in EXPECTED]
)
def test_the_passes_fire_and_the_outputs_agree(name, bf16_kernels):
    is_text = "bert" in name or "gpt" in name
    workload = load(f"hf:{name}", **{"length": 16} if is_text else {})
    if is_text:
        ids = torch.cat([batch.kwargs["input_ids"][:, :11] for batch in workload.batches])
        other = workload.kwargs | {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(7)}
    else:
        other = {"pixel_values": torch.cat([batch.kwargs["pixel_values"] for batch in workload.batches[:2]])}
    for recipe, tolerance in [(GRAPH, 1e-4), (BF16_GRAPH, 0.05)]:
        fast = optimize(workload.model, recipe=recipe, kwargs=workload.kwargs)
        for kwargs in (workload.kwargs, other):
            with torch.no_grad():
                assert distance(workload.model(**kwargs).logits, fast(**kwargs).logits) < tolerance
        report = fast.optimization
        wanted = {
            key: count for key, count in EXPECTED[name].items() if recipe == GRAPH or key != "linear_add"
        }
        assert all(report.counts[key] >= count for key, count in wanted.items()), report
        assert (report.graphs, report.eager_calls) == (2, 0)


def test_generate_runs_bf16_matmuls():
    workload = load("hf:openai-community/gpt2", length=6)
    ids = workload.kwargs["input_ids"]
    options = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": 4,
        "do_sample": False,
        "pad_token_id": 0,
    }
    fast = optimize(workload.model, (ids,), BF16_GRAPH)
    assert set(dispatched(fast.generate, ids, **options).matmul_dtypes) == {torch.bfloat16}
    kept = optimize(workload.model, (ids,), replace(BF16_GRAPH, keep_fp32="lm_head"))
    assert torch.equal(kept.generate(ids, **options), workload.model.generate(ids, **options))
    # A cache that the graph returned carries on in eager calls.
    step = kept(ids[:, -1:], past_key_values=kept(ids).past_key_values)
    assert distance(workload.model(torch.cat([ids, ids[:, -1:]], 1)).logits[:, -1:], step.logits) < 0.01


@pytest.mark.long
def test_tune_finds_distilgpt2s_head():
    result = tune(load("hf:distilbert/distilgpt2", length=32), "kl", 5e-4, precisions="bf16", time_limit=600)
    assert result.recipe.keep_fp32 == ("lm_head",)
    assert result.scores[BF16_GRAPH][0] > 10 * result.held_out_error
    assert not result.study.workload.notes


@pytest.mark.long
def test_flan_t5_overflows_in_fp16_and_is_repaired():
    workload = load("hf:google/flan-t5-small")
    full = Recipe(precision="fp16", casting="full")
    first = compare(workload, [full], tables="errors", time_limit=0.1).errors.query("first_nonfinite").iloc[0]
    assert first["module"].startswith("encoder.block")
    assert first["max_abs"] > 65_504
    result = tune(workload, precisions="fp16", time_limit=600)
    assert result.recipe.precision == "fp16"
    assert result.held_out_error < 0.01
    ids = workload.kwargs["input_ids"][:, :8]
    fast = optimize(workload.model, recipe=BF16, kwargs=workload.kwargs)
    assert set(dispatched(fast.generate, ids, max_new_tokens=2).matmul_dtypes) == {torch.bfloat16}
