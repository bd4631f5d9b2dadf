"""What a sample is asked to load."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load_workload`, checked and with the sample's defaults filled in."""

    name: str
    batch: int
    batches: int
    data: Path | None
    pretrained: bool
    length: int | None
    table_rows: int | None

    def refuse(self, *names: str) -> None:
        """Raise ValueError if any of these options, which the workload cannot honour, was given."""
        for option in names:
            if getattr(self, option):
                raise ValueError(f"{option}= does not apply to {self.name}.")
