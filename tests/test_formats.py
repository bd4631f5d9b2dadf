import math
import random

import pytest
import torch

from bf16lab import FormatExplorer, formats

TORCH = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TORCH |= {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@pytest.mark.parametrize("name", ["bf16", "fp16", "fp8_e4m3", "fp8_e5m2"])
def test_every_pattern_against_torch(name):
    entry = formats.get(name)
    patterns = torch.arange(1 << entry.bits).to(torch.int16 if entry.bits == 16 else torch.uint8)
    values = patterns.view(TORCH[name]).double().tolist()
    ordered = sorted({value for value in values if not math.isnan(value)})
    place = {value: index for index, value in enumerate(ordered)}
    for pattern, value in enumerate(values):
        assert repr(entry.decode(pattern)) == repr(value)
        if not math.isnan(value):
            assert entry.encode(value) == pattern
            if pattern % 7 == 0 and 0 < place[value] < len(ordered) - 1:
                assert entry.neighbours(value) == (ordered[place[value] - 1], ordered[place[value] + 1])


@pytest.mark.parametrize("name", TORCH)
def test_rounding_and_limits_against_torch(name):
    entry, info, rng = formats.get(name), torch.finfo(TORCH[name]), random.Random(0)
    assert (entry.bits, entry.largest, entry.smallest_normal, entry.epsilon) == (
        info.bits,
        info.max,
        info.tiny,
        info.eps,
    )
    values = torch.tensor(
        [rng.choice([-1, 1]) * rng.randrange(1, 4096) * 2.0 ** rng.randrange(-38, -3) for _ in range(3000)]
    )
    values = values[values.abs() <= info.max]
    assert [entry.round(value) for value in values.tolist()] == values.to(TORCH[name]).tolist()


def test_a_typed_number_is_rounded_once():
    assert formats.get("bf16").round(1 + 2**-8 + 2**-40) == 1 + 2**-7
    assert [formats.get("fp16").round(value) for value in (65_519.99, 65_520, 1.7e308)] == [
        65_504,
        math.inf,
        math.inf,
    ]


def test_tf32_has_fp16s_digits_and_fp32s_range():
    row = formats.table().loc["tf32"]
    assert (row["bits"], row["epsilon"], row["largest"]) == (19, 2**-10, (2 - 2**-10) * 2.0**127)
    assert formats.get("tf32").round(0.1) == torch.tensor(0.1).half().item()


def test_experiments():
    total = torch.zeros((), dtype=torch.bfloat16)
    for _ in range(3000):
        total += 1
    assert formats.long_sum()["result"][["bf16", "fp16", "fp32"]].tolist() == [total.item(), 2048, 3000]
    assert formats.lost_update()["result"][["bf16", "fp32"]].tolist() == pytest.approx([1.0, 1.1], rel=1e-5)
    assert formats.overflow()["result"][["fp16", "bf16"]].tolist() == [math.inf, 65_536]
    assert formats.underflow()["error"]["fp16"] == 1
    assert formats.cancellation()["result"]["bf16"] == (torch.tensor(1.01).bfloat16() - 1).item()


def test_the_explorer_flips_bits_and_survives_bad_text():
    explorer = FormatExplorer(1.0)
    assert "".join(bit.description for bit in explorer.bits.children) == f"{0x3F80:016b}"
    explorer.bits.children[0].click()
    explorer.bits.children[9].click()
    assert explorer.number.value == "-1.5"
    for text in ("0", "nan", "-inf", "1e999", "5e-324"):
        explorer.number.value = text
        assert "FP8_E4M3" in explorer.table.value
    explorer.number.value = "<b>"
    assert "&lt;b&gt;" in explorer.table.value
