"""`compare` and `tune` on pretrained models of many kinds: how much is fused, and with what error.

python benchmarks/models.py [NAME ...]
"""

import sys
from functools import partial

import torch
import transformers
from sklearn.datasets import load_sample_images

import bf16lab
from bf16lab.core.messages import figure
from bf16lab.core.recipe import BEST_BF16


def detection(name):
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"height": 384, "width": 512})
    batches = [dict(processor(photo, return_tensors="pt")) for photo in load_sample_images().images]
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    return bf16lab.Workload(model, kwargs=batches[0], batches=batches[1:])


def speech(name):
    """On three seconds of noise, since the project has no recording."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    noises = torch.randn(2, 48_000, generator=torch.Generator().manual_seed(0)).numpy() / 10
    batches = [dict(extractor(noise, sampling_rate=16_000, return_tensors="pt")) for noise in noises]
    if "whisper" in name:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        start = {"decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]), "use_cache": False}
        batches = [batch | start for batch in batches]
    else:
        model = transformers.AutoModelForCTC.from_pretrained(name)
    return bf16lab.Workload(model, kwargs=batches[0], batches=batches[1:], random_inputs=True)


def hub(name):
    return bf16lab.load_workload(f"hf:{name}", batches=2)


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("encoder", hub),
    "sentence-transformers/all-mpnet-base-v2": ("encoder", hub),
    "FacebookAI/roberta-base": ("encoder", hub),
    "distilbert/distilgpt2": ("decoder", hub),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("decoder", hub),
    "google-t5/t5-small": ("seq2seq", hub),
    "google/flan-t5-small": ("seq2seq", hub),
    "timm/resnet50.a1_in1k": ("CNN", hub),
    "microsoft/resnet-50": ("CNN", hub),
    "google/vit-base-patch16-224": ("ViT", hub),
    "facebook/dinov2-small": ("ViT", hub),
    "facebook/detr-resnet-50": ("detection", detection),
    "openai/whisper-tiny": ("speech", speech),
    "facebook/wav2vec2-base-960h": ("speech", speech),
}


def row(name):
    kind, load = MODELS.get(name, ("", hub))
    workload = load(name)
    study = bf16lab.compare(workload, BEST_BF16, time_limit=3, progress=False)
    print(
        name,
        *study.trials[1].notes,
        *dict.fromkeys(why for _, why in study.trials[1].left),
        sep="\n  ",
        file=sys.stderr,
    )
    ops, own = study.ops[study.ops["recipe"] == BEST_BF16.label], study.summary.iloc[1]
    layers = ops[ops["op"].str.match("linear|conv")]
    packed = sum(fired in ("prepack_weights", "generate_kernels") for fired, _ in study.trials[1].passes)
    best = bf16lab.tune(workload, budget=0.01, time_limit=45, progress=False)
    percent = partial(figure, digits=2)
    kept = f", {len(best.recipe.keep_fp32)} kept" if best.recipe.keep_fp32 else ""
    tuned = f"{best.recipe.precision}{' full' if best.recipe.casting == 'full' else ''}{kept}: {best.speedup:.2f}x"
    return [
        name,
        kind,
        f"{packed} of {layers['calls'].sum():.0f}",
        f"{own['speedup']:.2f}x",
        percent(100 * own["error"]) + "%",
        tuned,
    ]


if __name__ == "__main__":
    print(
        "| model | kind | convs and linears fused | speedup | error | `tune` within 1% |\n" + "|---" * 6 + "|"
    )
    for name in sys.argv[1:] or MODELS:
        try:
            print("|", " | ".join(row(name)), "|", flush=True)
        except Exception as error:
            print(f"| {name} | failed: {error!r:.300} |", flush=True)
