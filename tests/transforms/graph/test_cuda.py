"""CUDA as a device. The reading of a GPU's trace is tested everywhere; the rest needs a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import BF16, BF16_GRAPH, GRAPH, assert_agrees, cnn, distance, images, mlp

from bf16lab import Recipe, Workload, compare, optimize, tune
from bf16lab.measure import events, profile
from bf16lab.measure.sites import SiteLog
from bf16lab.measure.taps import Site

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_trace_is_read_by_gpu_time():
    def entry(category, name, start, duration, **args):
        return {
            "cat": category,
            "name": name,
            "ts": start,
            "dur": duration,
            "tid": category == "kernel",
            "args": args,
        }

    log = SiteLog()
    shapes = {
        "Input type": ["c10::BFloat16"],
        "Input Dims": [[2, 3, 8, 8]],
        "Input Strides": [[192, 64, 8, 1]],
    }
    raw = [
        entry("user_annotation", "bf16lab call", 0, 100),
        entry("user_annotation", f"bf16lab site {log.add(Site('stem'))}", 1, 50),
        entry("cpu_op", "aten::conv2d", 2, 40),
        entry("cuda_runtime", "cudaLaunchKernel", 5, 2, correlation=1),
        entry("cuda_driver", "cuLaunchKernel", 9, 2, correlation=2),
        entry("cpu_op", "aten::relu", 60, 30, **shapes),
        entry("cuda_runtime", "cudaLaunchKernel", 61, 2, correlation=3),
        entry("kernel", "void cudnn::ops::nchwToNhwcKernel<__nv_bfloat16>", 70, 300, correlation=1),
        entry("kernel", "sm90_xmma_fprop_implicit_gemm_nhwckrsc_nhwc", 400, 2000, correlation=2),
        entry("kernel", "vectorized_elementwise_kernel", 2500, 100, correlation=3),
    ]
    call = profile._Call(*events.as_trees(raw), log)
    assert {(op.module, op.op): ms for op, (_, ms, *_) in call.ops.items()} == {
        ("stem", "conv2d"): 2.3,
        ("", "relu"): 0.1,
    }
    ((row, amounts),) = call.conversions.items()
    assert (row.module, row.kind, row.target_tag, amounts) == ("stem", "reorder", "acdb", [1, 0, 0.3])


@needs_gpu
@pytest.mark.parametrize("recipe", [GRAPH, BF16_GRAPH], ids=lambda recipe: recipe.label)
def test_a_replay_answers_each_call_with_its_own_tensor(recipe):
    model, inputs = cnn().cuda(), [images(batch).cuda() for batch in (2, 2, 5, 2, 1)]
    fast = optimize(model, inputs[0], recipe)
    assert fast.optimization.counts["cuda_graph"] == 1
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = [assert_agrees(model, fast, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fast, inputs)), outputs)
    assert fast.optimization.eager_calls == 0


@needs_gpu
def test_the_baseline_is_true_fp32_and_tf32_is_a_recipe():
    model, x = mlp(512).cuda(), torch.randn(256, 512, device="cuda")
    exact, rounded = (optimize(model, x, Recipe(precision=name))(x) for name in ("fp32", "tf32"))
    assert distance(model.double()(x.double()), exact) < 1e-5
    assert (distance(exact, rounded) > 1e-5) == (torch.cuda.get_device_capability() >= (8, 0))


@needs_gpu
@pytest.mark.parametrize("task", ["inference", "training"])
def test_every_table_is_measured(task):
    labels = {"target": torch.tensor([0, 1]), "loss": torch.nn.functional.cross_entropy}
    study = compare(Workload(cnn(), images(), **labels), BF16, task=task, device="cuda", time_limit=0.2)
    assert (study.summary[["median_ms", "peak_mb"]] > 0).all(axis=None)
    assert study.ops.query("recipe == 'bf16' and module == 'conv2'")["self_ms"].sum() > 0
    assert "cast" in set(study.conversions["kind"])
    assert 0 < study.errors["local_error"].max() < 0.05


@needs_gpu
def test_tune():
    assert tune(Workload(cnn(), images()), budget=0.05, device="cuda").error <= 0.05
