"""Where jobs run. Each backend that ``spec.extensions`` lists is a module here, which defines ``connect``."""

from importlib import import_module

from pytest_ortrocm.backends.base import Backend, BackendOptions

__all__ = ["Backend", "BackendOptions", "connect"]


def connect(name: str, options: BackendOptions) -> Backend:
    backend: Backend = import_module(f"{__name__}.{name}").connect(options)
    return backend
