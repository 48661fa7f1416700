"""The state of NVIDIA GPUs, from the driver's management library. It starts no CUDA context."""

import ctypes
import threading

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.readings import Driver, GpuState

LIBRARY = "libnvidia-ml.so.1"
# From nvml.h.
_SUCCESS = 0
_UNINITIALIZED = 1
_INSUFFICIENT_SIZE = 7
_FUNCTION_NOT_FOUND = 13
_GPU_IS_LOST = 15
_RESET_REQUIRED = 16
_UNCORRECTED_ERRORS = 1
_SINCE_DRIVER_LOAD = 0
_NOT_AVAILABLE = 2**64 - 1


class _Memory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


class Nvml(Driver):
    """Loads the library at the first question, so that a run which leases no GPU does not pay for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards loading and the handles; NVML's own calls are thread-safe
        self._tried = False
        self._library: ctypes.CDLL | None = None
        self._handles: dict[str, ctypes.c_void_p] = {}

    def memory_used(self, gpu: Gpu) -> int | None:
        memory = _Memory()
        code = self._ask("nvmlDeviceGetMemoryInfo", gpu, ctypes.byref(memory))
        return memory.used if code == _SUCCESS else None

    def state(self, gpu: Gpu) -> GpuState:
        memory = _Memory()
        memory_code = self._ask("nvmlDeviceGetMemoryInfo", gpu, ctypes.byref(memory))
        errors = ctypes.c_ulonglong()
        ecc_code = self._ask(
            "nvmlDeviceGetTotalEccErrors", gpu, _UNCORRECTED_ERRORS, _SINCE_DRIVER_LOAD, ctypes.byref(errors)
        )
        return GpuState(
            used=memory.used if memory_code == _SUCCESS else None,
            total=memory.total if memory_code == _SUCCESS else None,
            ecc_errors=errors.value if ecc_code == _SUCCESS else None,
            lost=any(code in (_GPU_IS_LOST, _RESET_REQUIRED) for code in (memory_code, ecc_code)),
        )

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        number = ctypes.c_uint(0)
        function = "nvmlDeviceGetComputeRunningProcesses_v3"
        if self._ask(function, gpu, ctypes.byref(number), None) != _INSUFFICIENT_SIZE:
            return {}
        number.value += 16  # more may start before the second call
        listed = (_Process * number.value)()
        if self._ask(function, gpu, ctypes.byref(number), listed) != _SUCCESS:
            return {}
        found: dict[int, int | None] = {}
        for process in listed[: number.value]:
            if process.used == _NOT_AVAILABLE:
                found.setdefault(process.pid, None)
            else:  # a sandbox may give several processes one pid
                found[process.pid] = (found.get(process.pid) or 0) + process.used
        return found

    def close(self) -> None:
        with self._lock:
            self._call("nvmlShutdown")
            self._library = None
            self._handles.clear()

    def _ask(self, function: str, gpu: Gpu, *arguments: object) -> int:
        """Call a function that takes a device first, and return NVML's code."""
        with self._lock:
            if not self._tried:
                self._load()
            handle = self._handles.get(gpu.uuid)
            if handle is None:
                handle = ctypes.c_void_p()
                code = self._call("nvmlDeviceGetHandleByUUID", gpu.uuid.encode(), ctypes.byref(handle))
                if code != _SUCCESS:
                    return code
                self._handles[gpu.uuid] = handle
        return self._call(function, handle, *arguments)

    def _load(self) -> None:
        self._tried = True
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError:
            return
        if self._call("nvmlInit_v2") != _SUCCESS:
            self._library = None

    def _call(self, name: str, *arguments: object) -> int:
        library = self._library
        if library is None:
            return _UNINITIALIZED
        function = getattr(library, name, None)
        return int(function(*arguments)) if function else _FUNCTION_NOT_FOUND
