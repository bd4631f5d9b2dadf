"""bf16lab in turns with each peer that is installed: time, cold set-up, error, and share of the measured peak.

    python benchmarks/peers.py [inference | large | pretrained | others | training | NAME[@BATCH] ...] [--peers ...]

Every contender starts in a new process with empty caches. `--ipex PYTHON` names an environment that has IPEX,
cloudpickle and the same transformers.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cloudpickle
import contender
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import bf16lab
from bf16lab.core.messages import figure, interval
from bf16lab.measure.timing import speedup, time_pair

SUITES = {
    "inference": "resnext101@1 bert-large@1 dlrm@64",
    "large": "resnext101@16 bert-large@8 dlrm@2048",
    "pretrained": "hf:distilbert/distilgpt2 hf:FacebookAI/roberta-base hf:google/vit-base-patch16-224 "
    "hf:microsoft/resnet-50 hf:google/flan-t5-small hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "others": "digits@37 tiny-gpt@3 hf:sentence-transformers/all-MiniLM-L6-v2@3 hf:timm/resnet18.a1_in1k@5 "
    "hf:sentence-transformers/all-mpnet-base-v2@5 hf:distilbert/distilbert-base-uncased@7 hf:google-t5/t5-small@3 "
    "hf:facebook/dinov2-small@3 hf:openai-community/gpt2@2 bert-small@9",
    "training": "resnext101@16 bert-large@4 dlrm@2048",
}
OURS = {
    "inference": ["bf16 channels_last graph", "bf16 full channels_last graph"],
    "training": ["bf16 channels_last"],
}
# No telemetry from OpenVINO. And glibc keeps freed memory, as the allocators that the peers recommend do.
_ENVIRONMENT = {"CI": "true", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_HEAD = "workload | peer | its ms | our ms | our lead | recipe | error, its / ours | set-up s, its / ours | of peak"


class Flat(torch.nn.Module):
    """Tensors in and tensors out, which is what the peers' tracers take."""

    def __init__(self, model, args, kwargs):
        super().__init__()
        self.model, self.count = model, len(args)
        self.names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
        self.flags = {name: value for name, value in kwargs.items() if name not in self.names}

    def forward(self, *inputs):
        named = {name: inputs[self.count + index] for index, name in enumerate(self.names)}
        output = self.model(*inputs[: self.count], **named, **self.flags)
        return (output if isinstance(output, torch.Tensor) else output[0],)


class Contender:
    def __init__(self, stack, python, path, task, way):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(Path(folder, "log").open("w+"))  # noqa: SIM115
        environment = _ENVIRONMENT | os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        self.way = way
        self.process = stack.enter_context(
            subprocess.Popen([python, contender.__file__, path, task, way], env=environment, **pipes)
        )
        if not (line := self.process.stdout.readline()):
            log.seek(0)
            errors = [text for text in log.read().splitlines() if "Error" in text or "Exception" in text]
            raise RuntimeError((errors or [f"exit code {self.process.wait()}"])[-1][:120])
        self.setup_s, self.error = json.loads(line)

    def microseconds(self):
        time.sleep(0.02)  # The other's threads spin for a while after their last call.
        print(file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline()) * 1e6


def write_case(case, task, path):
    """Returns the FLOPs of one call or step."""
    name, _, batch = case.partition("@")
    workload = bf16lab.load_workload(name, batch=int(batch) if batch else None, batches=1)
    model = Flat(workload.model, workload.args, workload.kwargs).eval()
    inputs = [*workload.args, *(workload.kwargs[name] for name in model.names)]
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        expected = model(*inputs)
    cloudpickle.register_pickle_by_value(bf16lab)
    loss = workload.loss and task == "training" and partial(plain_loss, workload.target)
    torch.save((model, inputs, expected, loss), path, pickle_module=cloudpickle)
    return counter.get_total_flops() * (3 if task == "training" else 1)


def plain_loss(target, output):
    if target.is_floating_point():
        return torch.nn.functional.binary_cross_entropy_with_logits(output.float(), target)
    return torch.nn.functional.cross_entropy(output.flatten(0, -2).float(), target.flatten())


def race(case, task, peers, options, peak_gflops):
    """Print a row for each peer, and return our lead over the fastest."""
    leads = []
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "case.pt")
        flops = write_case(case, task, path)
        ours = [Contender(stack, sys.executable, path, task, label) for label in options.recipe or OURS[task]]
        turns = zip(*([one.microseconds() for one in ours] for _ in range(3 if ours[1:] else 1)), strict=True)
        paces = dict(zip(ours, map(min, turns), strict=True))
        for way, python in peers.items():
            with ExitStack() as own:
                try:
                    peer = Contender(own, python, path, task, way)
                except RuntimeError as error:
                    print(f"| {case} | {way} | failed: {error} |", flush=True)
                    continue
                if task == "inference" and not peer.error < 0.5:
                    print(f"| {case} | {way} | wrong result: its error is {peer.error:.2g} |", flush=True)
                    continue
                # A recipe that errs more may run only against a peer that errs about as much.
                allowed = [one for one in ours if one.error <= 1.25 * peer.error] or ours[:1]
                entry = min(allowed, key=paces.get)
                samples = time_pair(peer.microseconds, entry.microseconds, options.time_limit)
            lead, (theirs, mine) = speedup(*samples), (statistics.median(side) / 1e3 for side in samples)
            leads.append(lead.median)
            errors = " / ".join(figure(one.error, 2) for one in (peer, entry) if task == "inference")
            cells = [
                case,
                way,
                figure(theirs),
                figure(mine),
                f"{lead.median:.2f}x ({interval(lead.low, lead.high)})",
                entry.way,
            ]
            cells += [
                errors,
                f"{peer.setup_s:.1f} / {entry.setup_s:.1f}",
                f"{flops / mine / 1e6 / peak_gflops:.0%}",
            ]
            print("|", " | ".join(cells), "|", flush=True)
    return min(leads, default=math.nan)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(SUITES))
    parser.add_argument("--peers", nargs="+", choices=contender.INFERENCE, default=list(contender.INFERENCE))
    parser.add_argument(
        "--task", choices=OURS, default="inference", help="for cases that are named one by one"
    )
    parser.add_argument("--recipe", action="append", help="ours, the most exact first")
    parser.add_argument("--ipex", metavar="PYTHON")
    parser.add_argument("--time-limit", type=float, default=20.0)
    options = parser.parse_args()
    machine = bf16lab.probe_hardware()
    if machine.support("bf16") != "native":
        sys.exit("BF16 is emulated on this CPU, so the result would mean nothing.")
    absent = {name for name in ("zentorch", "openvino", "onnxruntime") if not importlib.util.find_spec(name)}
    pythons = {
        way: options.ipex if way == "ipex" else sys.executable for way in options.peers if way not in absent
    }
    print(machine)
    for suite in options.cases:
        task = "training" if suite == "training" else "inference" if suite in SUITES else options.task
        peers = {
            way: python
            for way, python in pythons.items()
            if python and (task == "inference" or way in contender.TRAINING)
        }
        print(f"\n{suite}\n\n| {_HEAD} |\n{'|---' * 9}|", flush=True)
        peak = machine.capability("bf16").gflops
        leads = [race(case, task, peers, options, peak) for case in SUITES.get(suite, suite).split()]
        listed = ", ".join(f"{lead:.2f}x" for lead in leads)
        print(f"\nOver the fastest peer: {listed}. Geometric mean: {statistics.geometric_mean(leads):.2f}x.")


if __name__ == "__main__":
    main()
