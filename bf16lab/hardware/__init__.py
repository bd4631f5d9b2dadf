"""What this machine can do in each precision."""

from bf16lab.hardware.capability import support
from bf16lab.hardware.machine import Machine
from bf16lab.hardware.probe import probe_hardware

__all__ = ["Machine", "probe_hardware", "support"]
