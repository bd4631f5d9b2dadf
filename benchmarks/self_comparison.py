"""The baseline against itself, ten times: how far a speedup can be trusted on this machine.

python benchmarks/self_comparison.py [WORKLOAD ...]
"""

import sys
import time

import bf16lab
from bf16lab import Recipe

print("| workload | runs within 0.97 to 1.03 | lowest | highest | seconds a run |")
print("|---" * 5 + "|")
for name in sys.argv[1:] or ["digits", "bert-small", "resnext101", "dlrm", "bert-large"]:
    workload = bf16lab.load_workload(name)
    bf16lab.compare(workload, [], tables=(), progress=False)
    start = time.perf_counter()
    runs = [
        bf16lab.compare(workload, [Recipe()], tables=(), progress=False).summary["speedup"][1]
        for _ in range(10)
    ]
    within = sum(0.97 <= run <= 1.03 for run in runs)
    seconds = (time.perf_counter() - start) / 10
    print(f"| {name} | {within} of 10 | {min(runs):.3f} | {max(runs):.3f} | {seconds:.1f} |", flush=True)
