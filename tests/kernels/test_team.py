"""Teams of any size give the same bits. Whatever could stall runs in a process with a time limit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from guard_pages import needs_kernels

pytestmark = needs_kernels
SCRIPT = """
import os, signal
import torch
from kernel_bench import Kernels
from bf16lab.kernels.isa import supported
from bf16lab.kernels.kernel import Contraction
from bf16lab.kernels.terms import RESULT

torch.set_num_threads(1)
kernels, layer = Kernels(supported()[-1]), Contraction(96, 96, False)
expected, weight = torch.randn(96, 96), torch.randn(96, 96) / 10
source, packed = kernels.view(expected), kernels.packed(weight, layer)
for _ in range(20):
    # Each layer reads the one before transposed, so every thread needs what all others wrote.
    result = kernels.add((96, 96), RESULT + source.permuted([1, 0]), layer, [source, packed])
    source, expected = kernels.kernels[-1].writes[0], expected.double() @ weight.double().T + expected.T
run = kernels.compile()
run()
assert (result - expected).norm() < 1e-5 * expected.norm()
alone = result.numpy().copy()

def is_right():
    for kernel in kernels.kernels:
        kernels.tensors[kernel.writes[0].buffer].numpy().fill(0)
    run()
    return bool((result.numpy() == alone).all())

for threads in (2, 7, 1, 4 * os.cpu_count(), 3):
    torch.set_num_threads(threads)
    assert is_right(), threads
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(0 if is_right() else 1)
assert os.waitpid(child, 0)[1] == 0 and is_right()
"""


@pytest.mark.parametrize(
    "limits", [{}, {"OMP_THREAD_LIMIT": "2", "OMP_DYNAMIC": "true"}], ids=["free", "limited"]
)
def test_changed_thread_counts_more_threads_than_cores_and_a_fork(limits):
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, (here, here.parent, here.parent.parent)))
    environment = {**os.environ, **limits, "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
