"""Hiding what the warm parent imported from the garbage collector, without changing what happens at a rank's exit.

A fork's collector would touch, and so copy, every page. But at exit it is the collector that frees modules and
classes, and with them whatever a rank has stored there.
"""

import gc
import io
import sys
from types import FunctionType, GeneratorType


def freeze() -> None:
    # At exit, Python empties the modules that something still refers to. Frozen, this cycle does so for good.
    modules: list[object] = list(sys.modules.values())
    modules.append(modules)
    gc.freeze()


def unfreeze_if_needed() -> None:
    """The last exit handler. Collecting everything takes a second with torch, so it is done only where it shows."""
    gc.collect()
    if any(map(_acts_when_freed, gc.get_objects())):
        gc.unfreeze()


def _acts_when_freed(thing: object) -> bool:
    # Not isinstance, which a lazy proxy would take for a reason to load.
    if type(thing) is io.FileIO:
        return not thing.closed and thing.writable()
    if type(thing) is GeneratorType:
        return thing.gi_frame is not None
    return any(type(vars(base).get("__del__")) is FunctionType for base in type(thing).__mro__)
