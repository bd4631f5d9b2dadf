import pytest
import torch
from helpers import BF16, distance

from bf16lab import Workload, load_workload, optimize
from bf16lab.core import trees
from bf16lab.workloads import resnet


def output_of(workload):
    with torch.no_grad():
        return workload.model(*workload.args, **workload.kwargs)


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("resnet18", {}, 11_689_512),
        ("resnext101", {}, 44_177_704),
        ("bert-small", {"length": 16}, 28_795_194),
        ("bert-large", {"length": 16}, 335_174_458),
        ("dlrm", {"table_rows": 100}, 26 * 100 * 128 + 2_368_897),
    ],
)
def test_samples_have_their_true_size_and_sane_activations(name, options, parameters):
    workload = load_workload(name, **options)
    assert sum(weight.numel() for weight in workload.model.parameters()) == parameters
    assert "random weights and inputs" in repr(workload)
    sizes = []
    for module in workload.model.modules():
        if isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
            module.register_forward_hook(lambda _, args, output: sizes.append(output.square().mean().sqrt()))
    assert workload.loss(output_of(workload), workload.target).isfinite()
    assert 0.05 < min(sizes) < max(sizes) < 20


def test_samples_are_seeded_and_leave_the_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (
        output_of(load_workload("DLRM", table_rows=9, batch=5, seed=seed)) for seed in (0, 0, 1)
    )
    assert first.shape == (5,)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_digits_is_really_trained():
    with torch.inference_mode():
        workload = load_workload("digits", batch=450)
    assert not workload.random_weights
    assert workload.metric(output_of(workload), workload.target) > 0.97


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnext", {}, "Did you mean 'resnext101'"),
        ("openai-community/gpt2", {}, "hf:openai-community/gpt2"),
        ("dlrm", {"pretrained": True}, "does not apply"),
        ("resnet18", {"batch": 0}, "batch must be"),
        ("bert-small", {"length": 513}, "from 4 to 512"),
        ("resnet18", {"data": "nowhere"}, "no data at"),
    ],
)
def test_bad_requests(name, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_workload(name, **options)


def test_a_workload_needs_a_module():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        Workload(lambda x: x, (torch.ones(1),))


def test_a_local_folder_with_safetensors_only(tmp_path):
    import transformers

    config = transformers.ViTConfig(image_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.ViTForImageClassification(config).eval()
    config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never opened"):
        load_workload(tmp_path)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 32}'
    )
    workload = load_workload(tmp_path, batch=3)
    fast = optimize(workload.model, recipe=BF16, kwargs=workload.kwargs)
    assert trees.named_tensors(workload.kwargs)["pixel_values"].shape == (3, 3, 32, 32)
    assert distance(model(**workload.kwargs).logits, fast(**workload.kwargs).logits) < 0.05


def test_resnext_uses_timms_names():
    with torch.device("meta"):
        shapes = {
            k: tuple(v.shape)
            for k, v in resnet.ResNet(resnet.SHAPES["resnext101_32x4d"]).state_dict().items()
        }
    assert shapes["layer3.22.conv2.weight"] == (512, 16, 3, 3)
    assert shapes["layer4.0.downsample.1.running_var"] == (2048,)
