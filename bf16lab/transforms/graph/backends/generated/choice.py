"""Where generated kernels can run, and which graphs `kernels="auto"` gives them."""

from enum import Enum

from torch.fx import Graph, Node

from bf16lab.hardware.capability import isa_cap, native_flags
from bf16lab.kernels import isa, team
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backends.generated.rounding import MULTIPLYING
from bf16lab.transforms.graph.backends.generated.rules.products import einsum_indices
from bf16lab.transforms.graph.nodes import aten, calls, find, is_constant, operands

#: The most that each of oneDNN's caps allows. Any other cap is above them all.
_CAPS = {
    **dict.fromkeys(("SSE41", "AVX")),
    **dict.fromkeys(("AVX2", "AVX2_VNNI", "AVX2_VNNI_2"), isa.AVX2),
    **dict.fromkeys(("AVX512_CORE", "AVX512_CORE_VNNI"), isa.AVX512),
}
_CAPS_BELOW_AMX = (*_CAPS, "AVX512_CORE_BF16", "AVX512_CORE_FP16", "AVX10_1_512")


class Obstacle(Enum):
    """What keeps generated kernels off a machine, in words that complete "as"."""

    INSTRUCTION_SET = "they need an x86 CPU with AVX2"
    OPENMP = "no OpenMP library was found in PyTorch"


def instruction_set() -> isa.InstructionSet | None:
    """The best one that this CPU has and that the cap on oneDNN allows."""
    highest = _CAPS.get(isa_cap() or "", isa.AVX512_BF16)
    allowed = [one for one in isa.supported() if highest and set(one.features) <= set(highest.features)]
    return allowed[-1] if allowed else None


def obstacle() -> Obstacle | None:
    if instruction_set() is None:
        return Obstacle.INSTRUCTION_SET
    return Obstacle.OPENMP if team.openmp() is None else None


def is_wanted(plan: Plan) -> bool:
    """Whether the recipe asks for generated kernels, or leaves the choice open and they would suit it."""
    recipe = plan.recipe
    if plan.device.type != "cpu" or not plan.runs("generate_kernels") or recipe.why_not_generated():
        return False
    if recipe.kernels != "auto":
        return recipe.kernels == "generated"
    # No kernel uses AMX's matrix unit. FP32 follows BF16, so that the two are compared on the same kernels.
    has_amx = "amx_bf16" in native_flags("bf16") and isa_cap() not in _CAPS_BELOW_AMX
    return plan.runs("prepack_weights") and not has_amx


def machine_note(plan: Plan) -> str | None:
    """What to tell a user whose recipe would get generated kernels on another machine."""
    reason = obstacle() if is_wanted(plan) else None
    return f"Generated kernels are not used, as {reason.value}." if reason else None


def serves(graph: Graph, plan: Plan) -> bool:
    if not is_wanted(plan) or obstacle():
        return False
    if plan.recipe.kernels == "generated":
        return True
    products = list(find(graph, *MULTIPLYING, aten.einsum, aten.tensordot))
    return bool(products) and not any(_is_better_on_onednn(node, plan) for node in products)


def _is_better_on_onednn(node: Node, plan: Plan) -> bool:
    """Whether a product would be left to PyTorch's stock kernel, or could not be laid out as the recipe says."""
    if calls(node, ops.conv):
        _, weight, _, stride, *_ = operands(node)
        return len(stride) > 2 or not is_constant(weight) or not plan.runs("channels_last")
    if calls(node, aten.conv_transpose1d, aten.conv_transpose2d):
        return not plan.runs("channels_last")
    if calls(node, aten.einsum):
        return plan.low is not None and einsum_indices(operands(node)[0]) is None
    return plan.low is not None and calls(node, aten.tensordot)
