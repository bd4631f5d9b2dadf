"""`fusion="graph"` against stock torch.compile with freezing: speed in one run, and cold set-up time.

python benchmarks/against_compile.py [--precision fp32] [WORKLOAD ...]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import bf16lab
from bf16lab import Recipe, metrics
from bf16lab.measure.timing import speedup, time_pair
from bf16lab.messages import figure


def graph(workload, precision):
    recipe = Recipe(precision=precision, layout="channels_last", fusion="graph")
    fast = bf16lab.optimize(workload.model, workload.args, recipe, kwargs=workload.kwargs)
    return lambda: fast(*workload.args, **workload.kwargs)


def compiled(workload, precision):
    """As PyTorch documents it for CPU inference, with none of this package in the way."""
    from torch._inductor import config

    config.freezing = True
    model = torch.compile(workload.model)

    def call():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return model(*workload.args, **workload.kwargs)

    call()
    return call


def clock(call):
    def run():
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3

    return run


def cold_seconds(name, precision, way):
    """From a loaded model to its first result, in a new process with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        command = [sys.executable, __file__, name, "--precision", precision, "--cold", way]
        return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def row(name, precision):
    starts = [[cold_seconds(name, precision, way) for way in ("graph", "compiled")] for _ in range(3)]
    setup = [statistics.median(side) for side in zip(*starts, strict=True)]
    shares = sorted(ours / theirs for ours, theirs in starts)
    workload = bf16lab.load_workload(name)

    def eager():
        return workload.model(*workload.args, **workload.kwargs)

    reference, ours, theirs = eager(), graph(workload, precision), compiled(workload, precision)
    errors = [metrics.worst_error(reference, call()) for call in (ours, theirs)]
    eager_ms, ours_ms = time_pair(clock(eager), clock(ours), 30)
    ratio = speedup(*time_pair(clock(theirs), clock(ours), 60))
    return [
        name,
        f"{figure(statistics.median(eager_ms))} ms",
        f"{speedup(eager_ms, ours_ms).median:.2f}x",
        f"{ratio.median:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})",
        f"{setup[0]:.1f} s / {setup[1]:.1f} s = {setup[0] / setup[1]:.2f} ({shares[0]:.2f} to {shares[-1]:.2f})",
        f"{errors[0]:.1g} / {errors[1]:.1g}",
    ]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnext101", "bert-large", "dlrm"])
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--cold", choices=["graph", "compiled"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cold:
        workload, start = bf16lab.load_workload(options.workloads[0]), time.perf_counter()
        {"graph": graph, "compiled": compiled}[options.cold](workload, options.precision)
        print(time.perf_counter() - start)
        return
    machine = bf16lab.probe_hardware()
    if machine.support(options.precision) != "native":
        sys.exit("BF16 is emulated on this CPU, so the result would mean nothing. Try --precision fp32.")
    print(machine, "\n")
    print(
        "| workload | FP32 eager | graph over eager | graph over compile | set-up, graph / compile | error |"
    )
    print("|---" * 6 + "|")
    for name in options.workloads:
        print("|", " | ".join(row(name, options.precision)), "|", flush=True)


if __name__ == "__main__":
    main()
