"""A training step with SGD against stock autocast and FP32 eager, as ratios from one run.

python benchmarks/training.py [--batch N] [WORKLOAD ...]
"""

import argparse
import copy
import gc
import statistics
import sys
import time
from itertools import product

import torch

import bf16lab
from bf16lab import Recipe
from bf16lab.measure.timing import speedup, time_pair
from bf16lab.messages import figure

BATCHES = {"resnext101": 16, "bert-large": 4, "dlrm": 2048}


def stepper(workload, way):
    model = copy.deepcopy(workload.model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    if way in ("master", "split"):
        bf16lab.optimize_training(
            model, optimizer, Recipe(precision="bf16", layout="channels_last", update=way)
        )

    def step():
        start = time.perf_counter()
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
    parser.add_argument("workloads", nargs="*", default=list(BATCHES))
    parser.add_argument("--batch", type=int)
    options = parser.parse_args()
    machine = bf16lab.probe_hardware()
    if machine.support("bf16") != "native":
        sys.exit("BF16 is emulated on this CPU, so the result would mean nothing.")
    print(machine, "\n\n| workload | update | against | its ms | our ms | speedup |\n" + "|---" * 6 + "|")
    for name in options.workloads:
        workload = bf16lab.load_workload(name, batch=options.batch or BATCHES.get(name))
        for update, peer in product(("master", "split"), ("autocast", "fp32")):
            samples = time_pair(
                stepper(workload, peer), stepper(workload, update), 60 if peer == "autocast" else 20
            )
            times = " | ".join(figure(statistics.median(side)) for side in samples)
            ratio = "{:.2f}x ({:.2f} to {:.2f})".format(*speedup(*samples))
            print(f"| {name} | {update} | {peer} | {times} | {ratio} |", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
