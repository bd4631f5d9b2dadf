"""CUDA graphs: record a program's kernel launches once for each input shape, and replay them in one call."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from bf16lab import metrics
from bf16lab.core import _torch, trees
from bf16lab.core.messages import brief

#: Each recording keeps its own intermediate tensors, so further shapes run kernel by kernel.
MAX_SHAPES = 8
#: A process can have only one capture under way.
_CAPTURING = threading.Lock()


class _Recording:
    def __init__(self, forward: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self.inputs = [tensor.detach().clone() for tensor in inputs]
        self.graph, self.done = torch.cuda.CUDAGraph(), torch.cuda.Event()
        caller, stream = torch.cuda.current_stream(), torch.cuda.Stream()
        stream.wait_stream(caller)
        try:
            # This also puts the caller's stream back after a failed capture, which `torch.cuda.graph` does not.
            with torch.cuda.stream(stream):
                # Lazy set-up cannot be recorded, and some of it, such as cuBLAS's workspace, is for one stream.
                with _torch.NoHostSync():
                    expected = forward(*self.inputs)
                with (
                    _CAPTURING,
                    torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"),
                ):
                    self.outputs = forward(*self.inputs)
        finally:
            caller.wait_stream(stream)
        if not metrics.worst_error(expected, self.replay(inputs)) <= 0.02:
            raise ValueError("the replay gives another result")

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        self.done.wait()  # The last caller may have been on another stream.
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        outputs = trees.map_tensors(Tensor.clone, self.outputs)
        self.done.record()
        return outputs


class Replay:
    """Stands in for a graph's forward. Where it cannot record, it calls that forward, and `refusal` says why."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self.forward, self.device, self.refusal = forward, device, ""
        self.recordings: dict[Hashable, _Recording] = {}
        self.lock = threading.Lock()

    def __call__(self, *inputs: Tensor) -> Any:
        key = tuple(tensor.shape for tensor in inputs)
        with self.lock, torch.cuda.device(self.device):
            if not (self.refusal or torch.cuda.is_current_stream_capturing()):
                if key not in self.recordings and len(self.recordings) < MAX_SHAPES:
                    self._record(key, inputs)
                if key in self.recordings:
                    return self.recordings[key].replay(inputs)
        return self.forward(*inputs)

    def _record(self, key: Hashable, inputs: Sequence[Tensor]) -> None:
        if not all(tensor.is_cuda for tensor in inputs):
            self.refusal = "an input is on the CPU"
            return
        try:
            with torch.inference_mode(False), torch.no_grad():
                self.recordings[key] = _Recording(self.forward, inputs)
        except Exception as error:
            self.refusal = f"recording it raised {brief(error)}"
