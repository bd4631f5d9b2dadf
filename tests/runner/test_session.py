"""What crosses to the worker, and what comes back."""

import os
import signal
import threading
from dataclasses import dataclass

import pytest
import torch
from helpers import images, mlp
from torch import nn

from bf16lab import Workload
from bf16lab.core.errors import CancelledError, TrialError, WorkerKilledError
from bf16lab.core.machine_lock import machine_lock
from bf16lab.runner import Session, Settings, transport
from bf16lab.tasks.requests import Describe


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transport_keeps_layout_ties_and_attributes():
    model = nn.Sequential(
        nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last), nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 1)
    )
    model[1].weight = model[0].weight
    model[1].weight.note = "tied"
    nn.utils.weight_norm(model[2])
    model.append(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1)))
    extras = [
        torch.tensor(2.5).bfloat16(),
        torch.arange(12).view(3, 4)[:, ::2],
        torch.empty(0),
        torch.ones(1).expand(3),
    ]
    arrived, others = transport.pack((model, extras)).open()
    assert arrived[0].weight is arrived[1].weight
    assert (arrived[0].weight.stride(), arrived[0].weight.note) == (model[0].weight.stride(), "tied")
    torch.testing.assert_close([arrived(x := images()), *others], [model(x), *extras])


def test_measurements_wait_for_each_other_across_processes():
    cancel = threading.Event()
    with Session(Workload(mlp(), torch.randn(3, 16)), Settings(), cancel) as session:
        session.request(Describe())
        threading.Timer(0.5, cancel.set).start()
        with machine_lock(), pytest.raises(CancelledError):
            session.request(Describe())


def test_only_a_kill_counts_as_one_whatever_the_message_says():
    @dataclass(frozen=True)
    class Fail:
        message: str = ""

        def run(self, evaluator):
            if self.message:
                raise RuntimeError(self.message)
            os.kill(os.getpid(), signal.SIGKILL)

    with Session(Workload(mlp(), torch.randn(3, 16)), Settings()) as session:
        with pytest.raises(TrialError, match="ran out of memory") as caught:
            session.request(Fail("It probably ran out of memory: try a smaller batch."))
        assert type(caught.value) is TrialError
        with pytest.raises(WorkerKilledError, match="ran out of memory"):
            session.request(Fail())
