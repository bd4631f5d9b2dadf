"""What the worker is sent: all that the model reads, in storage that torch owns."""

import functools
import importlib
import io
import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import Net
from torch import nn

from bf16lab import Workload, compare
from bf16lab.core.errors import TrialError
from bf16lab.runner import fingerprint, libraries, pack_workload, process, transport

FILES = {
    "my_settings.py": """
        import functools, threading
        GAIN, OFFSET, LATE, UNREAD = 1.0, 0.0, 1.0, 0
        LOCK = threading.Lock()
        class Limits:
            top = 1.0
        LOCAL = threading.local()
        def adjustable(function):
            factor = [1.0]
            wrapper = functools.wraps(function)(lambda: function() * factor[0])
            wrapper.adjust = lambda value: factor.insert(0, value)
            return wrapper
        @adjustable
        def unit():
            return LOCAL.unit if hasattr(LOCAL, "unit") else 1.0
        def scaled(x, by=1.0):
            with LOCK:
                return x * GAIN * Limits.top * by * unit()
        def doubled(x):
            return 2 * x
        def total(output, target):
            return output.sum().item() + OFFSET
    """,
    "my_layers.py": """
        import numpy, torch, my_settings
        class Options:
            __slots__ = ("gain",)
        class Base(torch.nn.Module):
            temperature = 1.0
        class Layer(Base):
            def __init__(self):
                super().__init__()
                self.options, self.table = Options(), numpy.ones(2)
                self.options.gain = 1.0
                self.weight = torch.nn.Parameter(torch.ones(()))
            def forward(self, x):
                from my_settings import LATE
                x = x * self.weight * self.options.gain * float(self.table[1]) / self.temperature
                return my_settings.scaled(x) * LATE
    """,
}
#: Edits that the warm worker takes in its stride, and edits to a module that it has imported.
OF_THE_MODEL = [
    "model.weight.data += 1",
    "model.options.gain = 3.0",
    "model.table[1] = 5",
    "layers.Base.temperature = 2.0",
    "layers.Layer.temperature = 4.0",
    "del layers.Layer.temperature",
]
OF_THE_HELPER = [
    "settings.GAIN = 7.0",
    "settings.OFFSET = 11.0",
    "settings.LATE = 13.0",
    "settings.Limits.top = 17.0",
    "settings.scaled.__defaults__ = (19.0,)",
    "settings.unit.adjust(23.0)",
]


@pytest.fixture
def scope(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace("\n        ", "\n").strip())
    monkeypatch.syspath_prepend(tmp_path)
    settings, layers = map(importlib.import_module, ("my_settings", "my_layers"))
    model = layers.Layer().eval()
    workload = Workload(model, torch.ones(1), target=0, metric=settings.total)
    yield {"settings": settings, "layers": layers, "model": model, "workload": workload}
    del sys.modules["my_settings"], sys.modules["my_layers"]


@pytest.mark.parametrize("sendable", [True, False])
def test_the_fingerprint_changes_with_what_is_read_and_with_nothing_else(scope, sendable):
    scope["model"].lock = None if sendable else threading.Lock()
    for edit in [*OF_THE_MODEL, *OF_THE_HELPER, "settings.scaled = settings.doubled"]:
        before = fingerprint(scope["workload"])
        scope["settings"].UNREAD += 1
        assert fingerprint(scope["workload"]) == before
        exec(edit, scope)
        assert fingerprint(scope["workload"]) != before, edit


def test_the_worker_measures_what_the_model_would_answer_now(scope):
    patch = "kept = settings.scaled; settings.scaled = settings.doubled"
    for edit in ["; ".join([*OF_THE_HELPER, patch]), "settings.scaled = kept", *OF_THE_MODEL]:
        exec(edit, scope)
        study = compare(scope["workload"], [], tables=(), time_limit=0.01, progress=False)
        expected = scope["settings"].total(scope["model"](torch.ones(1)), 0)
        assert (study.summary["task_metric"][0], study.workload.notes) == (pytest.approx(expected), []), edit


def measured_sum(model):
    """The sum of the model's output as `compare` finds it, and the study's notes."""
    workload = Workload(model.eval(), torch.ones(1), target=0, metric=lambda output, _: output.sum())
    study = compare(workload, [], tables=(), time_limit=0.01, progress=False)
    return study.summary["task_metric"][0], " ".join(study.workload.notes)


def test_a_setting_that_cannot_be_sent_keeps_the_model_in_this_process(scope):
    scope["settings"].LOCAL.unit = 6.0
    value, notes = measured_sum(scope["model"])
    assert (value, "my_settings.LOCAL" in notes) == (6, True)


def test_the_worker_follows_a_closure():
    gain = 2.0
    model = Net(lambda m, x: x * gain)
    assert measured_sum(model) == (2, "")
    gain = 3.0
    assert measured_sum(model) == (3, "")


def test_the_settings_of_an_installed_package_are_sent(tmp_path, monkeypatch):
    package = tmp_path / "site-packages/my_package"
    package.mkdir(parents=True)
    (package / "config.py").write_text("GAIN = 1")
    (package / "__init__.py").write_text(
        "import threading, torch\nfrom . import config\nLOCK = threading.Lock()\n"
        "class Layer(torch.nn.Module):\n    bias = 0\n"
        "    def forward(self, x):\n        with LOCK: return x * config.GAIN + self.bias"
    )
    monkeypatch.syspath_prepend(package.parent)
    library = importlib.import_module("my_package")
    try:
        library.config.GAIN, library.Layer.bias = 5, 2
        assert measured_sum(library.Layer()) == (7, "")
    finally:
        del sys.modules["my_package"], sys.modules["my_package.config"]


def test_a_model_on_a_patched_torch_is_measured_where_the_patch_is(monkeypatch):
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 3):
        value, notes = measured_sum(nn.ReLU())
    assert (value, "a hook is registered for all modules" in notes) == (3, True)
    monkeypatch.setattr(nn.functional, "relu", functools.wraps(nn.functional.relu)(lambda x, inplace: x * 4))
    value, notes = measured_sum(nn.ReLU())
    assert (value, "functional.relu has been patched" in notes) == (4, True)


def test_opening_a_pickled_workload_in_its_own_process_leaves_the_modules_alone(scope):
    gain = scope["settings"].GAIN = torch.ones(1)
    pack_workload(scope["workload"]).pickled.open()
    assert scope["settings"].GAIN is gain


def test_the_slots_of_a_module_are_sent():
    class Slotted(nn.Linear):
        __slots__ = ("gain",)

    model = Slotted(2, 2)
    model.gain = 3
    arrived = transport.pack(model).open()
    assert (arrived.gain, arrived.weight.equal(model.weight)) == (3, True)


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="needs read-only addresses")
def test_weights_stay_shareable_on_both_sides():
    model, stream = nn.Linear(64, 64), io.BytesIO()
    shared = torch._lazy_clone(model.weight.detach())
    pickled = transport.pack((model, np.arange(3)))
    pickled.digest(), transport.content_digest(model.state_dict()), transport.write(stream, pickled)
    assert model.weight.const_data_ptr() == shared.const_data_ptr()
    stream.seek(0)
    received = transport.read(stream)
    arrived, array = received.open()
    assert arrived.weight.equal(model.weight)
    assert array.tolist() == [0, 1, 2]
    assert torch._lazy_clone(arrived.weight).const_data_ptr() == received.buffers[0].const_data_ptr()


def test_a_package_installed_into_any_folder_is_a_library(tmp_path):
    (tmp_path / "thing-1.0.dist-info").mkdir()
    (tmp_path / "thing-1.0.dist-info/RECORD").write_text("thing/layers.py,sha256=abc,12\n")
    assert libraries.is_installed(str(tmp_path / "thing/layers.py"))
    assert not libraries.is_installed(str(tmp_path / "train.py"))


def test_the_timeout_covers_sending():
    worker = process.WorkerProcess(dict(os.environ))
    worker.process.send_signal(signal.SIGSTOP)
    rescue = threading.Timer(60, worker.process.kill)
    rescue.start()
    try:
        with pytest.raises(TrialError, match="timeout"):
            worker.request([transport.pack(torch.zeros(1 << 20))], threading.Event(), 0.1)
    finally:
        rescue.cancel()
