"""Type a number or flip its bits, and see what each format stores."""

import math
from typing import Any

import ipywidgets as widgets

from bf16lab import formats
from bf16lab.core.display import as_html_table
from bf16lab.widgets import parts


class FormatExplorer(widgets.VBox):
    """A widget to type a number or flip its bits, and see what each format stores.

    Args:
        value: The number to begin with.
        name: The format whose bits are shown first.
    """

    def __init__(self, value: float = 0.1, name: str = "bf16") -> None:
        self.number = widgets.Text(repr(float(value)), layout={"width": "220px"})
        self.format = widgets.ToggleButtons(options=list(formats.FORMATS), value=formats.get(name).name)
        #: A button for each bit of the chosen format, the sign first.
        self.bits = widgets.HBox()
        self.table = widgets.HTML()
        self._buttons = [widgets.Button().add_class("bf16lab-bit") for _ in range(32)]
        self._pattern = 0
        super().__init__(
            [
                parts.stylesheet(),
                parts.row(parts.captioned("number", self.number), parts.captioned("format", self.format)),
                parts.captioned("sign, exponent and mantissa: click a bit to flip it", self.bits),
                self.table,
            ]
        )
        self.add_class("bf16lab")
        for button in self._buttons:
            button.on_click(self._flip)
        for control in (self.number, self.format):
            control.observe(lambda _: self._show(), "value")
        self._show()

    def _flip(self, button: Any) -> None:
        chosen = formats.get(self.format.value)
        pattern = self._pattern ^ 1 << (chosen.bits - 1 - self._buttons.index(button))
        self.number.value = repr(chosen.decode(pattern))
        self._show_bits(pattern)  # Many patterns are NaN, so the number alone does not say which.

    def _show(self) -> None:
        try:
            value = float(self.number.value)
        except ValueError:
            self.table.value = parts.problem(
                f"{self.number.value!r} is not a number. Try 0.1, -3e38, inf or nan."
            )
            return
        rows = [["format", "bits", "stored", "below", "above", "relative error"]]
        for name, bits, *numbers, error in formats.store(value).itertuples():
            rows.append(
                [
                    name.upper(),
                    bits,
                    *(f"{n:.9g}" for n in numbers),
                    "" if math.isnan(error) else f"{error:.2g}",
                ]
            )
        self.table.value = as_html_table(rows)
        self._show_bits(formats.get(self.format.value).encode(value))

    def _show_bits(self, pattern: int) -> None:
        chosen = formats.get(self.format.value)
        self._pattern, self.bits.children = pattern, self._buttons[: chosen.bits]
        for index, (button, digit) in enumerate(
            zip(self._buttons, f"{pattern:0{chosen.bits}b}", strict=False)
        ):
            button.description = digit
            in_field = {
                "bf16lab-exponent": 0 < index <= chosen.exponent_bits,
                "bf16lab-mantissa": index > chosen.exponent_bits,
            }
            for name, applies in in_field.items():
                (button.add_class if applies else button.remove_class)(name)
