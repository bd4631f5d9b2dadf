"""A small CNN, really trained, so that there is a true accuracy to lose."""

from collections import OrderedDict
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from bf16lab.workloads import objectives
from bf16lab.workloads.batch import Batch
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.workload import Workload


def network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU()))

    return nn.Sequential(
        OrderedDict(
            block1=block(1, 32, 1),
            block2=block(32, 64, 2),
            block3=block(64, 64, 1),
            flatten=nn.Flatten(),
            classifier=nn.Linear(64 * 4 * 4, 10),
        )
    )


def split() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images and labels to train on, and a quarter held out. The split is the same for every seed."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    held_out = torch.arange(len(images)) % 4 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def _train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int = 4) -> None:
    # Momentum SGD, written out: making a torch.optim optimizer imports the compiler, which takes longer.
    weights = list(model.parameters())
    velocities = [torch.zeros_like(weight) for weight in weights]
    for epoch in range(epochs):
        for rows in torch.randperm(len(images)).split(64):
            with torch.enable_grad():
                gradients = torch.autograd.grad(
                    objectives.cross_entropy(model(images[rows]), labels[rows]), weights
                )
            for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                weight.sub_(velocity.mul_(0.9).add_(gradient), alpha=0.03 * (1 - epoch / epochs))


def load(options: LoadOptions) -> Workload:
    """Every full batch of the held-out images is scored, since they cost next to nothing."""
    options.refuse("data", "length", "table_rows")
    training, held_out = split()
    model = network()
    untrained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    _train(model, *training)
    shuffled = torch.randperm(len(training[0]))
    return Workload.of(
        model,
        _batches(*held_out, options.batch),
        loss=objectives.cross_entropy,
        metric=objectives.accuracy,
        optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9),
        train_batches=_batches(training[0][shuffled], training[1][shuffled], options.batch),
        initial_weights=untrained,
    )


def _batches(images: Tensor, labels: Tensor, size: int) -> list[Batch]:
    rows = torch.arange(max(1, len(images) // size) * size) % len(images)
    return [Batch((images[part],), target=labels[part]) for part in rows.split(size)]
