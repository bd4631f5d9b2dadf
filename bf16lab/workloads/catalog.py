"""The samples by name. To add one, write a function from `LoadOptions` to a `Workload` and list it here."""

import os
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import torch

from bf16lab.core.messages import require_count, unknown
from bf16lab.core.modes import Autocast, Float32Math
from bf16lab.core.openmp import FullTeams
from bf16lab.hardware.limits import require_room
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.seeding import PrivateGenerator
from bf16lab.workloads.workload import Workload


@dataclass(frozen=True)
class Sample:
    #: The module in this package whose `load` builds it. It is imported when needed.
    module: str
    batch: int
    about: str
    #: Roughly the bytes of one sample's inputs.
    size: int = 4096


_IMAGE = 4 * 3 * 224 * 224
SAMPLES = {
    "digits": Sample("digits", 64, "Small CNN, trained on handwritten digits"),
    "tiny-gpt": Sample("gpt", 16, "Two-layer transformer on bytes of text"),
    "resnet18": Sample("resnet", 1, "ResNet-18", _IMAGE),
    "bert-small": Sample("bert", 1, "BERT with 4 layers"),
    "resnet50": Sample("resnet", 1, "ResNet-50", _IMAGE),
    "resnext101": Sample("resnet", 1, "ResNeXt-101 32x4d", _IMAGE),
    "bert-large": Sample("bert", 1, "BERT-Large"),
    "dlrm": Sample("dlrm", 64, "DLRM with 26 tables", 512),
}


def default_batch(name: str) -> int:
    return SAMPLES[name.lower()].batch if name.lower() in SAMPLES else 1


def load_workload(
    name: str | os.PathLike[str],
    *,
    batch: int | None = None,
    data: str | os.PathLike[str] | None = None,
    pretrained: bool = False,
    length: int | None = None,
    table_rows: int | None = None,
    batches: int = 4,
    seed: int = 0,
) -> Workload:
    """Load a sample, a hub model or a saved model, with inputs for it.

    Args:
        name: One of `SAMPLES`, "hf:OWNER/NAME", or the folder of a saved model.
        batch: The samples in one call. By default, the sample's own number.
        data: A text file, an image folder or a Criteo log.
        pretrained: Whether to download a sample's trained weights.
        length: The tokens in a sequence.
        table_rows: The rows in each of DLRM's tables.
        batches: The most batches to read or make.
        seed: Decides the random weights and inputs.

    Returns:
        The workload, with its model in eval mode. An option that does not apply to it raises ValueError.
    """
    for option, value in {"batch": batch, "length": length, "table_rows": table_rows}.items():
        if value is not None:
            require_count(option, value)
    require_count("batches", batches)
    path = None if data is None else Path(data).expanduser()
    if path is not None and not path.exists():
        raise FileNotFoundError(f"There is no data at {path}.")
    name = os.fspath(name).strip()
    if name.lower() in SAMPLES:
        name = name.lower()
        sample = SAMPLES[name]
    elif name.startswith("hf:") or Path(name).expanduser().is_dir():
        sample = Sample("hub", 1, "")
    else:
        error = unknown("workload", name, SAMPLES)
        error.add_note(
            f"For a hub model, write 'hf:{name if '/' in name else 'OWNER/NAME'}'; or give a folder."
        )
        raise error
    options = LoadOptions(name, batch or sample.batch, batches, path, pretrained, length, table_rows)
    require_room(options.batch, batches * sample.size)
    load = import_module(f"bf16lab.workloads.{sample.module}").load
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        Autocast("cpu", None),
        Float32Math("cpu"),
        FullTeams(),
        torch.device("cpu"),
        PrivateGenerator(seed),
    ):
        workload: Workload = load(options)
    return replace(workload, model=workload.model.eval(), name=name)
