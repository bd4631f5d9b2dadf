"""A training step with SGD against stock autocast and FP32 eager, as ratios from one run.

python benchmarks/training.py [--no-products] [WORKLOAD ...]

With --no-products, matmuls return zeros at once. What is left is everything that differs from autocast
(casts, gradients, the update), and that can be timed on a CPU that emulates BF16.
"""

import argparse
import copy
import statistics
import sys
import time
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bf16lab
from bf16lab import Recipe
from bf16lab.measure.timing import speedup, time_pair
from bf16lab.messages import figure

BATCHES = {"resnext101": 8, "bert-large": 4, "dlrm": 2048}


class NoProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            return args[-1].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        return func(*args, **(kwargs or {}))


def stepper(workload, way, mode):
    model = copy.deepcopy(workload.model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    if way in ("master", "split"):
        bf16lab.optimize_training(
            model, optimizer, Recipe(precision="bf16", layout="channels_last", update=way)
        )

    def step():
        start = time.perf_counter()
        with mode():
            with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
                loss = workload.loss(model(*workload.args, **workload.kwargs), workload.target)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return (time.perf_counter() - start) * 1e3

    step()
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--no-products", action="store_true")
    options = parser.parse_args()
    machine = bf16lab.probe_hardware()
    if not options.no_products and machine.support("bf16") != "native":
        sys.exit("BF16 is emulated on this CPU, so the result would mean nothing. Try --no-products.")
    print(machine, "\n\n| workload | update | against | its ms | our ms | speedup |\n" + "|---" * 6 + "|")
    mode, peers = (NoProducts, ["autocast"]) if options.no_products else (nullcontext, ["autocast", "fp32"])
    for name in options.workloads or (["bert-large", "dlrm"] if options.no_products else BATCHES):
        # Attention is a product too, and a short sequence keeps it out of the way.
        short = {"length": 8} if options.no_products and "bert" in name else {}
        workload = bf16lab.load_workload(name, batch=BATCHES.get(name), **short)
        for update in ("master", "split"):
            ours = stepper(workload, update, mode)
            for peer in peers:
                samples = time_pair(stepper(workload, peer, mode), ours, 30)
                times = " | ".join(figure(statistics.median(side)) for side in samples)
                ratio = "{:.2f}x ({:.2f} to {:.2f})".format(*speedup(*samples))
                print(f"| {name} | {update} | {peer} | {times} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
