"""What `compare` returns."""

import os
from functools import cached_property
from pathlib import Path

from bf16lab.core.display import Card, Displayed
from bf16lab.core.recipe import Recipe
from bf16lab.study import Measurements, display, files
from bf16lab.study.findings import fastest, findings


class Study(Measurements, Displayed):
    """The result of a comparison: raw samples, with the tables, findings and report that derive from them.

    `compare` makes one, and `Study.load` opens a saved one. docs/study.md describes each table.

    Args:
        workload: What was measured, without its weights or data.
        machine: Where it was measured.
        trials: All that was measured of each recipe. The baseline comes first.
        created: The time of the measurement, in ISO 8601. By default, now.
    """

    @cached_property
    def findings(self) -> list[str]:
        """Sentences on what the measurements show, each with the option to try."""
        return findings(self)

    def report(self, path: str | os.PathLike[str] | None = None, recipe: Recipe | str | None = None) -> Path:
        """Write the study as one HTML file that opens offline.

        Args:
            path: The file to write. By default, a new one in the current folder.
            recipe: The recipe, or label, that the verdict and plots are about. By default, the fastest.

        Returns:
            The file that was written.
        """
        from bf16lab.plots.report import page  # Here, so that a study does not load plotly.

        label = self._label(recipe or fastest(self))
        if self._trials[label].status == "failed":
            raise ValueError(f"{label} failed, so there is no verdict on it. Choose another recipe.")
        return files.write_atomically(path or files.unused_name("bf16lab-report", ".html"), page(self, label))

    def _card(self) -> Card:
        return display.card(self)
