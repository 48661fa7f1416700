"""What a driver can say about a GPU at one moment. None always means that it cannot be read."""

from dataclasses import dataclass

from pytest_ortrocm.devices.gpu import Gpu


@dataclass(frozen=True)
class GpuState:
    """The counters only grow, so compare two readings: one alone may show what happened long ago."""

    used: int | None = None  # bytes, by all processes
    total: int | None = None
    ecc_errors: int | None = None  # uncorrectable ones
    lost: bool = False  # it is gone, or needs a reset
    resets: int | None = None  # since this monitor first read the GPU's state


class Driver:
    """Reads one vendor's GPUs. This base class knows nothing, which is right for emulated ones."""

    def memory_used(self, gpu: Gpu) -> int | None:
        return None

    def state(self, gpu: Gpu) -> GpuState:
        return GpuState()

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        """The bytes that each process holds, by the pid that the driver knows it by."""
        return {}

    def close(self) -> None:
        pass
