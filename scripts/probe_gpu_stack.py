"""Print, as a JSON list on the last line, what keeps this interpreter's torch and ORT from using the GPUs.

The argument is the backend, rocm or cuda. This runs in a process of its own, because a mismatched library may crash.
"""

import json
import sys
from collections.abc import Iterator
from importlib import import_module

ORTMODULE = "onnxruntime.training.ortmodule"


def torch_problems(backend: str) -> Iterator[str]:
    torch = import_module("torch")
    platform, build = ("ROCm", torch.version.hip) if backend == "rocm" else ("CUDA", torch.version.cuda)
    if not build:
        yield f"torch {torch.__version__} is not built for {platform}"
    elif not torch.cuda.is_available():
        yield f"torch {torch.__version__} is built for {platform} {build}, but sees no GPU"


def ort_problems(backend: str) -> Iterator[str]:
    onnxruntime = import_module("onnxruntime")
    if (provider := f"{backend.upper()}ExecutionProvider") not in onnxruntime.get_available_providers():
        yield f"onnxruntime {onnxruntime.__version__} has no {provider}"
    elif import_module(ORTMODULE)._FALLBACK_INIT_EXCEPTION:
        yield f"ORTModule's extensions are not built: {sys.executable} -m {ORTMODULE}.torch_cpp_extensions.install"


def problems(backend: str) -> Iterator[str]:
    for name, check in (("torch", torch_problems), ("onnxruntime with training", ort_problems)):
        try:
            yield from check(backend)
        except Exception as error:
            yield f"{name} does not import: {error}"


if __name__ == "__main__":
    found = list(problems(sys.argv[1]))
    print(f"\n{json.dumps(found)}")
