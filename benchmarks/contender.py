"""One contender of peers.py, in a process of its own. It needs only torch and that contender's package.

Each way takes the model and its inputs, and returns a function that makes one call or one training step.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

BF16 = partial(torch.autocast, "cpu", torch.bfloat16)


def under_autocast(model, inputs):
    def call():
        with BF16():
            return model(*inputs)

    return call


def channels_last(model, inputs):
    relaid = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    return model.to(memory_format=torch.channels_last), relaid


def compiled(model, inputs, **options):
    """Freezing and the C++ wrapper, as PyTorch's tutorials for CPU inference have it."""
    from torch._inductor import config

    config.freezing, config.cpp_wrapper = True, "backend" not in options
    model, inputs = channels_last(model, inputs)
    return under_autocast(torch.compile(model, **options), inputs)


def zentorch(model, inputs):
    import zentorch  # noqa: F401

    return compiled(model, inputs, backend="zentorch")


def openvino(model, inputs):
    import openvino as ov

    hints = {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": "LATENCY"}
    converted = ov.convert_model(model, example_input=tuple(inputs), input=[list(x.shape) for x in inputs])
    request = ov.Core().compile_model(converted, "CPU", hints).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


def onnxruntime(model, inputs):
    """In FP32, since its CPU kernels have no BF16."""
    import onnxruntime as ort

    path, names = Path(tempfile.gettempdir(), "model.onnx"), [f"input_{i}" for i in range(len(inputs))]
    torch.onnx.export(model, tuple(inputs), path, input_names=names)
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # Between calls it is the other's turn.
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    used = {entry.name for entry in session.get_inputs()}
    arrays = {name: x.numpy() for name, x in zip(names, inputs, strict=True) if name in used}
    return lambda: session.run(None, arrays)


def ipex(model, inputs):
    import intel_extension_for_pytorch

    model, inputs = channels_last(model, inputs)
    model = intel_extension_for_pytorch.optimize(model, dtype=torch.bfloat16)
    with BF16():
        frozen = torch.jit.freeze(torch.jit.trace(model, tuple(inputs), check_trace=False, strict=False))
    for _ in range(2):  # TorchScript fuses on the second call.
        frozen(*inputs)
    return lambda: frozen(*inputs)


def ours(model, inputs, label):
    import bf16lab

    fast = bf16lab.optimize(model, tuple(inputs), bf16lab.Recipe.parse(label))
    return lambda: fast(*inputs)


INFERENCE = {
    "fp32": lambda model, inputs: lambda: model(*inputs),
    "plain-autocast": under_autocast,
    "autocast": lambda model, inputs: under_autocast(*channels_last(model, inputs)),
    "compile": compiled,
    "max-autotune": partial(compiled, mode="max-autotune"),
    "zentorch": zentorch,
    "openvino": openvino,
    "onnxruntime": onnxruntime,
    "ipex": ipex,
}
TRAINING = ("fp32", "plain-autocast", "autocast", "compile", "ipex")


def trainer(model, inputs, way, loss):
    """SGD at a rate too small to matter, with updates that are exact in FP32."""
    if way in TRAINING[2:]:
        model, inputs = channels_last(model, inputs)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-12)
    if way == "ipex":
        import intel_extension_for_pytorch

        model, optimizer = intel_extension_for_pytorch.optimize(model, torch.bfloat16, optimizer)
    elif way == "compile":
        model = torch.compile(model)
    elif way not in TRAINING:
        import bf16lab

        bf16lab.optimize_training(model, optimizer, bf16lab.Recipe.parse(way))

    def step():
        with BF16(enabled=way in TRAINING[1:]):
            value = loss(model(*inputs)[0])
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return ()

    return step


def timed(call):
    """The median of the calls that fill 60 ms. If there are several, the first only warms the caches."""
    times = []
    while sum(times) < 0.06 or (len(times) < 2 and times[0] < 0.3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def main(path, task, way):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    model, inputs, expected, loss = torch.load(path, weights_only=False)  # Written by peers.py a moment ago.
    torch.set_grad_enabled(task == "training")
    start = time.perf_counter()
    if task == "training":
        call = trainer(model, inputs, way, loss)
    else:
        call = INFERENCE.get(way, partial(ours, label=way))(model, inputs)
    outputs = call()
    seconds = time.perf_counter() - start
    errors = [
        (torch.as_tensor(a).double() - b).norm() / b.double().norm()
        for a, b in zip(outputs, expected, strict=False)
    ]
    del model, outputs, expected
    print(json.dumps([seconds, float(max(errors, default="nan"))]), file=replies)
    for _ in sys.stdin:
        print(timed(call), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
