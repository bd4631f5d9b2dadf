"""`tune` on two pretrained models, and the memory that the per-layer error needs. Downloads the models.

python benchmarks/numerics.py [TEXT_FILE]
"""

import sys
import threading
import time

import psutil

import bf16lab
from bf16lab import Recipe
from bf16lab.runner import stop_worker

data = sys.argv[1] if len(sys.argv) > 1 else None


def tuned(name, **options):
    workload = bf16lab.load_workload(name, data=data)
    start = time.perf_counter()
    result = bf16lab.tune(workload, progress=False, **options)
    print(f"\n{name}, in {time.perf_counter() - start:.0f} s\n{result}")
    return workload, result


workload, result = tuned("hf:distilbert/distilgpt2", metric="kl", budget=1e-3, precisions="bf16")
plain = bf16lab.optimize(
    workload.model, recipe=Recipe(precision="bf16", fusion="graph"), kwargs=workload.kwargs
)
unseen = [batch.kwargs for batch in workload.batches]
kl = sum(bf16lab.metrics.score("kl", workload.model(**k), plain(**k), k) for k in unseen) / len(unseen)
print(f"KL on unseen text: {kl:.2g} in plain BF16, {kl / result.held_out_error:.0f} times the tuned recipe's")

workload, _ = tuned("hf:google/flan-t5-small", precisions="fp16")
print(*bf16lab.compare(workload, [Recipe(precision="fp16", casting="full")], time_limit=1).findings, sep="\n")


def worker_peak_mb(workload, recipes, tables):
    stop_worker()
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak.extend(child.memory_info().rss for child in psutil.Process().children())

    threading.Thread(target=watch).start()
    bf16lab.compare(workload, recipes, tables=tables, time_limit=1, progress=False)
    done.set()
    return max(peak) / 2**20


workload = bf16lab.load_workload("bert-large")
alone = worker_peak_mb(workload, [], ())
for recipe in (Recipe(precision="bf16"), Recipe(precision="bf16", fusion="graph")):
    peak = worker_peak_mb(workload, [recipe], "errors")
    print(
        f"bert-large, errors under {recipe.label}: {peak:.0f} MB, {peak / alone:.2f} times FP32's {alone:.0f} MB"
    )
