"""Run kernels on tensors, with guard pages around all their memory."""

import torch
from guard_pages import guarded

from bf16lab.kernels.kernel import Kernel
from bf16lab.kernels.launch import Place, Schedule, Workspace
from bf16lab.kernels.library import Library
from bf16lab.kernels.packing import pack_weight, plan_panels
from bf16lab.kernels.sizes import Evaluator
from bf16lab.kernels.terms import RESULT
from bf16lab.kernels.views import View

_DTYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.bool: "bool",
    torch.int32: "int32",
    torch.int64: "int64",
}


class Kernels:
    def __init__(self, isa, at_end=True):
        self.isa, self.at_end, self.tensors, self.kernels = isa, at_end, {}, []

    def view(self, tensor):
        name = f"tensor_{len(self.tensors)}"
        self.tensors[name] = guarded(tensor, self.at_end)
        return View(name, _DTYPES[tensor.dtype], (), ()).restrided(tensor.shape, tensor.stride())

    def packed(self, weight, layer):
        panels = plan_panels(self.isa, layer)
        packed = torch.empty(panels.size_in_bytes, dtype=torch.uint8)
        pack_weight(weight, panels, packed)
        return self.view(packed.view(torch.int32))

    def add(self, shape, term=RESULT, primitive=None, operands=(), dtype=torch.float32):
        """A kernel. The tensor that it will fill is returned."""
        target = self.view(torch.full(tuple(shape), torch.nan).to(dtype))
        term = term.with_loads(lambda view: view.expanded(target.shape))
        self.kernels.append(Kernel(target.shape, ((target, term),), primitive, tuple(operands)))
        return self.tensors[target.buffer]

    def compile(self):
        """A function that runs all kernels in one native call."""
        places = {
            name: Place(number, 0, tensor.untyped_storage().nbytes())
            for number, (name, tensor) in enumerate(self.tensors.items(), 1)
        }
        schedule = Schedule(Library(self.kernels, self.isa), Evaluator([]), places, 0)
        workspace = Workspace(len(places) + 1)
        for name, tensor in self.tensors.items():
            workspace.addresses[places[name].number] = tensor.data_ptr()
        return lambda: workspace.run(schedule, 0, len(self.kernels))

    def run(self):
        self.compile()()
