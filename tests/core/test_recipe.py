import dataclasses
import random

import pytest

from bf16lab import Recipe
from bf16lab.core.recipe import CHOICES, PASS_NAMES
from bf16lab.transforms.graph.backends import BACKENDS
from bf16lab.transforms.graph.passes import PASSES


def test_repr_runs_and_labels_tell_recipes_apart():
    rng = random.Random(0)
    recipes = {
        Recipe(
            **{name: rng.choice(choices) for name, choices in CHOICES.items()},
            keep_fp32=rng.sample(["a", "b.*", "it's"], rng.randrange(3)),
            skip_passes=rng.sample(PASS_NAMES, rng.randrange(2)),
            backend=rng.choice(["inductor", "eager"]),
            loss_scaling=rng.random() < 0.5,
        )
        for _ in range(300)
    }
    assert all(eval(repr(recipe)) == recipe for recipe in recipes)
    assert len({recipe.label for recipe in recipes}) == len(recipes)
    assert repr(Recipe()) == "Recipe()"


def test_names_are_a_set_and_a_string_is_one_name():
    assert Recipe(keep_fp32=["b", "a", "a"]) == Recipe(keep_fp32={"a", "b"})
    assert Recipe(keep_fp32="head").keep_fp32 == ("head",)


def test_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe().precision = "bf16"


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"precision": "BF16"}, "'bf16'"),
        ({"layout": "channel_last"}, "'channels_last'"),
        ({"skip_passes": "conv_ad"}, "'conv_add'"),
    ],
)
def test_a_misspelling_gets_the_nearest_value(fields, hint):
    with pytest.raises(ValueError, match=f"Did you mean {hint}"):
        Recipe(**fields)


def test_every_pass_can_be_named():
    rewrites = [*PASSES, *(name for backend in BACKENDS for name in backend.passes)]
    kernel_choices = ["channels_last", "prepack_weights", "pair_groups", "attention_matmuls", "cuda_graph"]
    assert sorted({*rewrites, *kernel_choices, "generate_kernels", "fuse_pointwise"}) == sorted(PASS_NAMES)


def test_a_label_names_its_recipe():
    chance = random.Random(0)
    for _ in range(200):
        recipe = Recipe(
            **{name: chance.choice(values) for name, values in CHOICES.items()},
            keep_fp32=chance.sample(["a.*", "Head", "b.0"], chance.randrange(3)),
            skip_passes=chance.sample(PASS_NAMES, chance.randrange(3)),
            backend=chance.choice(["inductor", "openvino"]),
            loss_scaling=chance.random() < 0.5,
        )
        words = recipe.label.split()
        chance.shuffle(words)
        assert Recipe.parse(" ".join(words)) == recipe
