"""Models from the Hugging Face hub or a folder: text encoders, language models and image models."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from bf16lab.workloads import objectives, resnet
from bf16lab.workloads.batch import Batch
from bf16lab.workloads.data.images import image_batches
from bf16lab.workloads.data.text import masked_batches, sequence_length, text_batch, token_rows
from bf16lab.workloads.download import fetch
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.workload import Workload

_SAFE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def load(options: LoadOptions) -> Workload:
    name = options.name.removeprefix("hf:")
    folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else fetch(name)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json. Save a model there with save_pretrained().")
    if not any(folder.glob("*.safetensors")):
        raise FileNotFoundError(f"{name} has no safetensors weights, and pickled weights are never opened.")
    if "pretrained_cfg" in json.loads((folder / "config.json").read_text(encoding="utf-8")):
        return resnet.load_checkpoint(options, folder)
    return load_transformer(options, folder)


@contextmanager
def _quiet() -> Iterator[None]:
    """What matters in transformers' loading report goes into the workload's notes."""
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


@_quiet()
def load_transformer(options: LoadOptions, folder: Path, kind: Any = None) -> Workload:
    options.refuse("table_rows")
    config = transformers.AutoConfig.from_pretrained(folder, **_SAFE)
    kind = kind or _model_class(options, config)
    model, loading = kind.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **_SAFE
    )
    if model.main_input_name == "input_ids":
        workload = _text(options, folder, model)
    elif model.main_input_name == "pixel_values":
        workload = _images(options, folder, model)
    else:
        raise ValueError(
            f"{options.name} takes {model.main_input_name}, and only text and images are prepared for you. "
            "Make its inputs yourself and pass Workload(model, kwargs={...})."
        )
    notes = list(workload.notes)
    if config.dtype in (torch.bfloat16, torch.float16):
        notes.append(f"The checkpoint is stored in {config.dtype}, so the FP32 weights were rounded before.")
    if missing := sorted(loading["missing_keys"]):
        notes.append(f"The checkpoint lacks {len(missing)} weights, such as {missing[0]}; those are random.")
    if not config.architectures and (unused := sorted(loading["unexpected_keys"])):
        notes.append(
            f"config.json names no class, so {type(model).__name__} was loaded. "
            f"It leaves out {len(unused)} of the checkpoint's weights, such as {unused[0]}."
        )
    return replace(workload, notes=notes, random_weights=bool(missing))


def _model_class(options: LoadOptions, config: Any) -> Any:
    if not config.architectures:
        return transformers.AutoModel
    name = config.architectures[0]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(
            f"{options.name} is a {name}, a class that transformers {transformers.__version__} does not have. "
            "Load it with its own code, and pass Workload(model, kwargs={...})."
        )
    return kind


def _text(options: LoadOptions, folder: Path, model: Any) -> Workload:
    config = model.config
    if not any(
        (folder / name).is_file() for name in ("tokenizer.json", "vocab.txt", "vocab.json")
    ) and not any(folder.glob("*.model")):
        raise FileNotFoundError(
            f"{options.name} has no tokenizer. Save it there with tokenizer.save_pretrained()."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFE)
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 20)
    probe = tokenizer("a", return_special_tokens_mask=True)
    special = probe["special_tokens_mask"]
    ids = probe["input_ids"]
    frame = ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]
    rows = token_rows(
        options,
        lambda text: tokenizer.encode(text, add_special_tokens=False),
        sequence_length(options, limit),
        frame,
    )
    if config.is_encoder_decoder:
        start = config.decoder_start_token_id
        batches = []
        for part in rows:
            # The decoder is fed the opening of the same text, as if it were copying it.
            target = part[:, : max(2, part.shape[1] // 4)].contiguous()
            shifted = torch.cat([torch.full_like(target[:, :1], start), target[:, :-1]], dim=1)
            batches.append(text_batch(part, target, decoder_input_ids=shifted, use_cache=False))
        return Workload.of(model, batches, loss=objectives.cross_entropy if model.can_generate() else None)
    if model.can_generate():
        following = torch.cat([rows[..., 1:], torch.full_like(rows[..., :1], objectives.IGNORED)], dim=-1)
        batches = [
            text_batch(part, target, use_cache=False) for part, target in zip(rows, following, strict=True)
        ]
        return Workload.of(model, batches, loss=objectives.cross_entropy, metric=objectives.perplexity)
    if type(model).__name__.endswith("ForMaskedLM") and tokenizer.mask_token_id is not None:
        batches = masked_batches(rows, tokenizer.mask_token_id, tokenizer.all_special_ids)
        return Workload.of(model, batches, loss=objectives.cross_entropy, metric=objectives.accuracy)
    return Workload.of(model, [text_batch(part, None) for part in rows])


def _images(options: LoadOptions, folder: Path, model: Any) -> Workload:
    options.refuse("length")
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder, **_SAFE)
    classifies = type(model).__name__.endswith("ForImageClassification")
    images, notes = image_batches(
        options,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        classes=model.config.num_labels if classifies else None,
        names=model.config.label2id if classifies else None,
    )
    batches = [Batch(kwargs={"pixel_values": batch.args[0]}, target=batch.target) for batch in images]
    if not classifies:
        return Workload.of(model, batches, notes=notes)
    return Workload.of(model, batches, loss=objectives.cross_entropy, metric=objectives.accuracy, notes=notes)
