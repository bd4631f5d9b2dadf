"""ResNet and ResNeXt, with timm's parameter names so that its checkpoints load as they are."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core.messages import unknown
from bf16lab.workloads import objectives
from bf16lab.workloads.batch import Batch
from bf16lab.workloads.data.images import centre_crop, image_batches
from bf16lab.workloads.download import fetch
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.workload import Workload


@dataclass(frozen=True)
class Shape:
    depths: Sequence[int]
    bottleneck: bool = True
    groups: int = 1
    group_width: int = 64


SHAPES = {
    "resnet18": Shape((2, 2, 2, 2), bottleneck=False),
    "resnet34": Shape((3, 4, 6, 3), bottleneck=False),
    "resnet50": Shape((3, 4, 6, 3)),
    "resnet101": Shape((3, 4, 23, 3)),
    "resnet152": Shape((3, 8, 36, 3)),
    "resnext50_32x4d": Shape((3, 4, 6, 3), groups=32, group_width=4),
    "resnext101_32x4d": Shape((3, 4, 23, 3), groups=32, group_width=4),
    "resnext101_32x8d": Shape((3, 4, 23, 3), groups=32, group_width=8),
}
CHECKPOINTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnext101": "timm/resnext101_32x4d.gluon_in1k",
}


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Block(nn.Module):
    """Two 3x3 convs or, as a bottleneck, a 3x3 between two 1x1; then the shortcut is added."""

    def __init__(self, inputs: int, planes: int, stride: int, shape: Shape) -> None:
        super().__init__()
        self.outputs = planes * 4 if shape.bottleneck else planes
        width = planes * shape.group_width // 64 * shape.groups
        convs = [_conv(inputs, planes, 3, stride), _conv(planes, planes, 3)]
        if shape.bottleneck:
            middle = _conv(width, width, 3, stride, shape.groups)
            convs = [_conv(inputs, width, 1), middle, _conv(width, self.outputs, 1)]
        self.depth = len(convs)
        for number, conv in enumerate(convs, start=1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
            self.add_module(f"act{number}", nn.ReLU(inplace=True))
        self.downsample = None
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                _conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        for number in range(1, self.depth + 1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x))
            if number == self.depth:
                x += shortcut
            x = getattr(self, f"act{number}")(x)
        return x


class ResNet(nn.Module):
    def __init__(self, shape: Shape, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = _conv(3, 64, 7, 2)
        self.bn1 = nn.BatchNorm2d(64)
        self.act1 = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        channels, stages = 64, []
        for stage, depth in enumerate(shape.depths):
            blocks = []
            for index in range(depth):
                blocks.append(Block(channels, 64 << stage, 2 if stage and not index else 1, shape))
                channels = blocks[-1].outputs
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.global_pool(x).flatten(1))  # type: ignore[no-any-return]


def _randomize(model: ResNet) -> None:
    """Weights that keep activations near 1 at any depth, and norms that are not the identity."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.mul_(6**0.5)  # From PyTorch's default scale to He's.
        elif isinstance(module, nn.BatchNorm2d):
            for name, tensor in module.state_dict().items():
                if name != "num_batches_tracked":
                    tensor.add_(torch.randn(tensor.shape), alpha=0.05)
    for block in model.modules():
        if isinstance(block, Block):
            block.get_parameter(f"bn{block.depth}.weight").mul_(0.15)


def load(options: LoadOptions) -> Workload:
    if options.pretrained:
        return load_checkpoint(options, fetch(CHECKPOINTS[options.name]))
    options.refuse("length", "table_rows")
    model = ResNet(SHAPES.get(options.name) or SHAPES[f"{options.name}_32x4d"])
    _randomize(model)
    if options.data:
        batches, notes = image_batches(options, centre_crop, classes=1000)
    else:
        shape = options.batches, options.batch
        batches = [
            Batch((torch.randn(shape[1], 3, 224, 224),), target=labels)
            for labels in torch.randint(1000, shape)
        ]
        notes = []
    return Workload.of(
        model,
        batches,
        loss=objectives.cross_entropy,
        random_weights=True,
        random_inputs=not options.data,
        notes=notes,
    )


def load_checkpoint(options: LoadOptions, folder: Path) -> Workload:
    """A checkpoint as timm publishes it: config.json and model.safetensors."""
    from safetensors.torch import load_file

    options.refuse("length", "table_rows")
    config: dict[str, Any] = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if config["architecture"] not in SHAPES:
        error = unknown("timm architecture", config["architecture"], SHAPES)
        error.add_note("For any other, build the model with timm and pass Workload(model, args=(x,)).")
        raise error
    with torch.device("meta"):
        model = ResNet(SHAPES[config["architecture"]], config["num_classes"])
    model.load_state_dict(load_file(folder / "model.safetensors"), assign=True)
    card = config["pretrained_cfg"]
    crop = partial(
        centre_crop, size=card["input_size"][-1], share=card["crop_pct"], mean=card["mean"], std=card["std"]
    )
    batches, notes = image_batches(options, crop, classes=config["num_classes"])
    return Workload.of(model, batches, loss=objectives.cross_entropy, metric=objectives.accuracy, notes=notes)
