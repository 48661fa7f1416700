"""What the visibility variables leave of a list of GPUs.

Each runtime has a grammar of its own. These follow ROCR-Runtime and HIP from ROCm 6.2 on, and CUDA's guide.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pytest_ortrocm.devices.gpu import Gpu

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
Parsed = tuple[list[Gpu], str]  # the devices kept, and why the list ended early


@dataclass(frozen=True)
class Mask:
    """What one variable did."""

    variable: str
    value: str
    before: int
    kept: tuple[Gpu, ...]
    cause: str  # why it keeps less than it seems to name, if it does

    @property
    def setting(self) -> str:
        plain = re.fullmatch(r"[\w,+-]+", self.value)
        return f"{self.variable}={self.value if plain else repr(self.value)}"


def apply_masks(gpus: Sequence[Gpu], environ: Mapping[str, str], *, nvidia: bool = False) -> list[Mask]:
    """The variables that take effect, in order. The last one's ``kept`` is what a program sees."""
    layers: list[tuple[str, Callable[[str, Sequence[Gpu]], Parsed]]]
    layers = [(CUDA, _cuda)] if nvidia else [(ROCR, _rocr), (HIP if HIP in environ else CUDA, _hip)]
    masks: list[Mask] = []
    for variable, parse in layers:
        if (value := environ.get(variable)) is None:
            continue
        kept, cause = parse(value, gpus) if value not in ("", "-1") else ([], "")
        if masks and cause and "out of range" in cause:
            cause += f", because it counts from 0 within what {ROCR} leaves"
            cause += "; both hold the same list, so unset one of them" if value == masks[0].value else ""
        masks.append(Mask(variable, value, len(gpus), tuple(kept), cause))
        gpus = kept
    return masks


def _tokens(value: str) -> list[str]:
    return value.removesuffix(",").split(",")


def _pick(token: str, found: int | Sequence[Gpu], gpus: Sequence[Gpu]) -> Gpu | str:
    """The device that a token names, as an index or as a UUID's matches; or else why it names none."""
    if isinstance(found, int):
        return gpus[found] if 0 <= found < len(gpus) else f"{token} is out of range"
    if len(found) == 1:
        return found[0]
    return f"{token!r} names {'more than one' if found else 'no'} device"


def _rocr(value: str, gpus: Sequence[Gpu]) -> Parsed:
    kept: list[Gpu] = []
    for token in map(str.strip, _tokens(value)[: len(gpus)]):
        found: int | list[Gpu] = []
        if not token:
            return [], "an empty entry stops the ROCm runtime from starting"
        if number := re.fullmatch(r"([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([1-9][0-9]{0,30}))", token):
            base = 16 if number[2] else 8 if number[3] else 10
            found = int(number[1] + (number[2] or number[3] or number[4]), base)
        elif 5 <= len(token) <= 20:
            found = [gpu for gpu in gpus if gpu.uuid != Gpu.uuid and gpu.uuid.upper().startswith(token.upper())]
        if isinstance(gpu := _pick(token, found, gpus), str):
            return kept, f"the list ends where {gpu}"
        if gpu in kept:
            return kept, f"the list ends where {token} is repeated"
        kept.append(gpu)
    return kept, ""


def _hip(value: str, gpus: Sequence[Gpu]) -> Parsed:
    kept: list[Gpu] = []
    cause = ""
    for token in _tokens(re.sub(r'^"(.*)"$', r"\1", value)):
        found: int | list[Gpu] = []
        if token != token.strip():
            return kept, f"the list ends at {token!r}, because HIP allows no space in it"
        if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", token):
            found = int(token)
        elif token.startswith("GPU-"):
            found = [gpu for gpu in gpus if gpu.uuid.startswith(token)][:1]
        if isinstance(gpu := _pick(token, found, gpus), str):
            return kept, f"the list ends where {gpu}"
        if gpu in kept:
            cause = f"{token} is repeated"
        else:
            kept.append(gpu)
    return kept, cause


def _cuda(value: str, gpus: Sequence[Gpu]) -> Parsed:
    kept: list[Gpu] = []
    for token in map(str.strip, _tokens(value)):
        if token.startswith("MIG-"):
            return kept, "MIG instances cannot be leased"
        number = re.match(r"[+-]?[0-9]{1,30}", token)
        named = [gpu for gpu in gpus if token.startswith("GPU-") and gpu.uuid.startswith(token)]
        if isinstance(gpu := _pick(token, int(number[0]) if number else named, gpus), str):
            return kept, f"the list ends where {gpu}"
        if gpu in kept:
            return [], f"{token} is repeated, which hides every device"
        kept.append(gpu)
    return kept, ""


def narrowed(backend: str, gpus: Sequence[Gpu]) -> dict[str, str]:
    """The masks that confine a child to ``gpus``.

    ROCR_ holds the lease, so that a program that rewrites HIP_ or CUDA_ still cannot leave it.
    """
    if backend == "cpu" or not gpus:
        return dict.fromkeys((ROCR, HIP, CUDA), "-1")
    if backend == "cuda":
        return {CUDA: ",".join(gpu.uuid for gpu in gpus)}
    inner = ",".join(map(str, range(len(gpus))))
    return {ROCR: ",".join(str(gpu.index) for gpu in gpus), HIP: inner, CUDA: inner}
