"""Why a machine with AMD GPUs needs the package amdsmi for warm starts."""

from pytest_ortrocm.spec.modules import is_installed

EFFECT = "without it torch starts HIP to count the GPUs, so suites that preload DeepSpeed or ORTModule run cold"
FIX = "pip install /opt/rocm/share/amd_smi, and use torch 2.4 or later"


def cold_hint(backend: str) -> str:
    """What to add to the reason why a fork could not use its GPU; empty unless amdsmi is missing on ROCm."""
    if backend != "rocm" or is_installed("amdsmi"):
        return ""
    return f"amdsmi is not installed: {EFFECT} ({FIX})"
