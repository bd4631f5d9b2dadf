"""One widget for all of a dashboard's figures.

plotly's own FigureWidget sends a 5 MB bundle for each figure, and goes stale after a page reload.
"""

from collections.abc import Iterable
from pathlib import Path

import anywidget
import traitlets
from plotly.offline import get_plotlyjs

from bf16lab.plots.style import CONFIG, Figure


class Figures(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("figures.js").read_text(encoding="utf-8")

    library = traitlets.Unicode().tag(sync=True)
    config = traitlets.Dict(CONFIG).tag(sync=True)
    figures = traitlets.List(traitlets.Unicode()).tag(sync=True)
    #: The layers that were clicked last, as `plots.layers.tag` writes them. Every figure marks them.
    selected = traitlets.Unicode().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(library=get_plotlyjs())

    def draw(self, figures: Iterable[Figure]) -> None:
        self.figures = [figure.to_json() for figure in figures]
