"""What a driver can say about a GPU at one moment. None always means that it cannot be read."""

from dataclasses import dataclass

from pytest_ortrocm.devices.gpu import Gpu

FILLED = 0.5  # of a GPU's memory; a desktop's display takes far less


@dataclass(frozen=True)
class GpuState:
    """The counters only grow, so compare two readings: one alone may show what happened long ago."""

    used: int | None = None  # bytes, by all processes
    total: int | None = None
    ecc_errors: int | None = None  # uncorrectable ones
    lost: bool = False  # it is gone, or needs a reset
    resets: int | None = None  # since this monitor first read the GPU's state

    @property
    def filled(self) -> bool:
        """Whether so much memory is in use that a test which expects a whole GPU may run out."""
        if self.used is None or not self.total:
            return False
        return self.used > FILLED * self.total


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
