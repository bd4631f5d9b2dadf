"""The two controls that ipywidgets lacks."""

from collections.abc import Callable
from html import escape
from pathlib import Path

import anywidget
import traitlets

_SOURCE = Path(__file__).with_name("inputs.js").read_text(encoding="utf-8")


class Toggles(anywidget.AnyWidget):
    """Toggle buttons of which single ones can be disabled. Pressing such a one shows the reason."""

    _esm = _SOURCE + "export default { render: toggles };"

    title = traitlets.Unicode().tag(sync=True)
    #: Each is (value, label, help, reason why it is disabled).
    options = traitlets.List(traitlets.Any()).tag(sync=True)
    value = traitlets.Any().tag(sync=True)


class Panel(anywidget.AnyWidget):
    """HTML whose buttons, made by `button`, call `handler(action, argument)`."""

    _esm = _SOURCE + "export default { render: panel };"

    value = traitlets.Unicode().tag(sync=True)

    def __init__(self, handler: Callable[[str, str], None]) -> None:
        super().__init__()
        self.on_msg(lambda _, message, __: handler(str(message["action"]), str(message["argument"])))


def button(text: str, action: str, argument: object = "", *, pressed: bool = False) -> str:
    """A button for a `Panel`. The page itself does the action "copy": it puts the argument on the clipboard."""
    data = f'data-action="{action}" data-argument="{escape(str(argument))}"'
    style = "bf16lab-button bf16lab-on" if pressed else "bf16lab-button"
    return f'<button class="{style}" {data}>{escape(text)}</button>'
