"""What a saved study or sweep may hold, field by field. msgspec checks a file against it, and names the field."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from bf16lab.core import recipe
from bf16lab.hardware.capability import Support
from bf16lab.measure.activations import HIGHEST_EXPONENT, LOWEST_EXPONENT
from bf16lab.tasks import get_task

# The bounds are far beyond any measurement. They keep sums and ratios finite.
Count = Annotated[int, Meta(ge=0, le=2**62)]
Size = Annotated[int, Meta(ge=1, le=2**62)]
Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
Pair = Annotated[list[str], Meta(min_length=2, max_length=2)]
Phase = Literal["forward", "backward", "optimizer"]


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt key is damage too."""


class Recipe(Record):
    precision: recipe.Precision
    casting: recipe.Casting
    layout: recipe.Layout
    fusion: recipe.Fusion
    keep_fp32: list[str]
    skip_passes: list[str]
    backend: str
    update: recipe.Update
    loss_scaling: bool
    kernels: recipe.Kernels = "auto"

    def __post_init__(self) -> None:
        recipe.Recipe(**msgspec.structs.asdict(self))


class Workload(Record):
    name: str
    inputs: str
    task: str
    batch: Count | None
    samples: Count | None
    placement: list[list[Count]]
    device: str
    random_weights: bool
    random_inputs: bool
    metric: str | None
    noise: float
    notes: list[str]

    def __post_init__(self) -> None:
        get_task(self.task)


class Device(Record):
    device: str
    name: str
    gb_per_s: Positive


class Capability(Record):
    device: str
    precision: recipe.Precision
    support: Support
    evidence: str
    kernel: str
    gflops: Amount | None
    stock_gflops: Amount | None


class Machine(Record):
    devices: list[Device]
    capabilities: list[Capability]
    threads: Size
    memory_gb: Amount
    isa_cap: str | None
    versions: dict[str, str]

    def __post_init__(self) -> None:
        if "torch" not in self.versions:
            raise ValueError("`versions` lacks `torch`")


class Op(Record):
    module: str
    op: str
    phase: Phase
    kind: str
    shapes: str
    dtype: str
    calls: Count
    self_ms: Finite
    flops: Count
    bytes: Count
    covers: list[str]


class Conversion(Record):
    module: str
    kind: Literal["reorder", "cast", "copy"]
    tensor: Literal["weight", "activation"]
    source: str
    target: str
    source_tag: str
    target_tag: str
    count: Count
    bytes: Count
    ms: Amount
    phase: Phase


class LayerError(Record):
    module: str
    call: Count
    local_error: float
    accumulated_error: float
    max_abs: float
    overflow: Count
    underflow: Count
    nonfinite: Count
    first_nonfinite: bool
    dtype: str
    fused_with: str
    exponents: list[Count]

    def __post_init__(self) -> None:
        if len(self.exponents) not in (0, bins := HIGHEST_EXPONENT - LOWEST_EXPONENT + 1):
            raise ValueError(f"`exponents` must hold {bins} counts, or none")


class Output(Record):
    """Each metric is there only if it applies to the output."""

    output: str
    relative: float | UnsetType = UNSET
    centred: float | UnsetType = UNSET
    max_abs: float | UnsetType = UNSET
    cosine: float | UnsetType = UNSET
    kl: float | UnsetType = UNSET
    top1: float | UnsetType = UNSET
    ranks: float | UnsetType = UNSET
    nonfinite: Count | UnsetType = UNSET


class Gradient(Record):
    module: str
    parameter: str
    norm: float
    distance: float
    nonzero: Count
    flushed: Count
    nonfinite: Count

    def __post_init__(self) -> None:
        if self.flushed > self.nonzero:
            raise ValueError("`flushed` is more than `nonzero`")


Serving = dict[Literal["p50_ms", "p99_ms", "calls", "memory_mb"], Amount]


class Trial(Record):
    recipe: Recipe
    status: Literal["ok", "failed"]
    notes: list[str]
    setup_s: float
    samples_ms: list[Positive]
    baseline_ms: list[Positive]
    serving: Serving
    baseline_serving: Serving
    error: float
    task_metric: float
    error_samples: Count
    metric_samples: Count
    peak_mb: float
    passes: list[Pair]
    left: list[Pair]
    outputs: list[Output]
    ops: list[Op]
    conversions: list[Conversion]
    errors: list[LayerError]
    phases_ms: dict[str, Amount]
    gradient_error: float
    gradients: list[Gradient]
    timeline: list[tuple[str, str, Finite, Finite]]

    def __post_init__(self) -> None:
        for name in ("serving", "baseline_serving"):
            if len(getattr(self, name)) not in (0, 4):
                raise ValueError(f"`{name}` must hold 4 figures, or none")


class Study(Record):
    format: Literal["bf16lab-study"]
    version: int
    created: str
    workload: Workload
    machine: Machine
    trials: Annotated[list[Trial], Meta(min_length=1)]

    def __post_init__(self) -> None:
        device = "cuda:0" if self.workload.device == "cuda" else self.workload.device
        if device not in [entry.device for entry in self.machine.devices]:
            raise ValueError("`workload.device` is not among `machine.devices`")
        phases = get_task(self.workload.task).phases
        for index, trial in enumerate(self.trials):
            if trial.phases_ms and trial.phases_ms.keys() != set(phases):
                raise ValueError(f"`trials[{index}].phases_ms` must hold {list(phases)}, or nothing")
            if index and len(trial.samples_ms) != len(trial.baseline_ms):
                raise ValueError(f"`trials[{index}].samples_ms` and its `baseline_ms` differ in length")


class Setting(Record):
    batch: Size
    instances: Size | None
    host: str | None


class Point(Record):
    setting: Setting
    host: str
    study: Study | None
    problem: str


class Sweep(Record):
    format: str
    version: int
    name: str
    identity: str
    recipes: list[Recipe]
    points: list[Point]


def checked(document: object, kind: type[Record]) -> dict[str, Any]:
    """The document with each number in its field's type. Raises `msgspec.ValidationError` if it does not fit."""
    return msgspec.to_builtins(msgspec.convert(document, kind))  # type: ignore[no-any-return]
