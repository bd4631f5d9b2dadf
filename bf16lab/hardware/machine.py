"""A machine's description, as a plain value that a study can save."""

from dataclasses import dataclass

from bf16lab.core.display import Card, Displayed
from bf16lab.core.messages import unknown
from bf16lab.hardware.capability import PRECISIONS, Support


@dataclass(frozen=True)
class Capability:
    """One precision on one device: the verdict and its evidence."""

    device: str
    precision: str
    support: Support
    #: The CPU flags or the compute capability behind the verdict.
    evidence: str
    #: The kernel that ran the measured matmul, and the rate of the fastest one.
    kernel: str
    gflops: float | None
    #: The rate of plain `F.linear`, which in FP32 goes to another library.
    stock_gflops: float | None


@dataclass(frozen=True)
class Device:
    device: str
    name: str
    #: Measured memory bandwidth, reads plus writes.
    gb_per_s: float


@dataclass(frozen=True, repr=False)
class Machine(Displayed):
    """The result of `probe_hardware`: the devices, and what each can do in each precision."""

    devices: tuple[Device, ...]
    capabilities: tuple[Capability, ...]
    threads: int
    memory_gb: float
    isa_cap: str | None
    versions: dict[str, str]

    def capability(self, precision: str, device: object = "cpu") -> Capability | None:
        """Look up what was measured of one precision on one device.

        Args:
            precision: "fp32", "bf16", "fp16" or "tf32".
            device: "cpu" or a CUDA device.

        Returns:
            Its support, evidence and rates, or None if the machine has no such device.
        """
        if precision not in ("fp32", *PRECISIONS):
            raise unknown("precision", precision, ("fp32", *PRECISIONS))
        wanted = (_indexed(device), precision)
        return next((entry for entry in self.capabilities if (entry.device, entry.precision) == wanted), None)

    def support(self, precision: str, device: object = "cpu") -> Support:
        """Tell whether a device computes in a precision itself.

        Args:
            precision: "fp32", "bf16", "fp16" or "tf32".
            device: "cpu" or a CUDA device.

        Returns:
            "native", "emulated" or "unsupported". Nothing is supported on a device that is absent.
        """
        found = self.capability(precision, device)
        return found.support if found else "unsupported"

    def device(self, device: object = "cpu") -> Device:
        """Look up one of the machine's devices.

        Args:
            device: "cpu" or a CUDA device.

        Returns:
            Its name and memory bandwidth.
        """
        return next(entry for entry in self.devices if entry.device == _indexed(device))

    def _card(self) -> Card:
        cap = f", capped at {self.isa_cap}" if self.isa_cap else ""
        names = " + ".join(device.name for device in self.devices)
        title = (
            f"{names}, {self.threads} threads{cap}, {self.memory_gb:.0f} GB, torch {self.versions['torch']}"
        )
        rows = [["device", "format", "support", "GFLOP/s", "vs FP32", "kernel", "evidence"]]
        for entry in self.capabilities:
            fp32 = self.capability("fp32", entry.device)
            rate = ["", ""]
            if entry.gflops and fp32 and fp32.gflops:
                rate = [f"{entry.gflops:,.0f}", f"{entry.gflops / fp32.gflops:.2f}x"]
            rows.append(
                [entry.device, entry.precision.upper(), entry.support, *rate, entry.kernel, entry.evidence]
            )
        return Card(title, rows)


def _indexed(device: object) -> str:
    return "cuda:0" if str(device) == "cuda" else str(device)
