"""``ortrocm init``: a marked test and a manifest, or the bundled suites, written into a project."""

import argparse
import os
import shlex
from pathlib import Path

from pytest_ortrocm.errors import InputError

PACKAGE = Path(__file__).parents[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Nothing is overwritten: if a file is there with other contents, no file is written."
    parser.add_argument("folder", nargs="?", default=Path(), type=Path, metavar="DIR", help="default: this folder")
    parser.add_argument("--suites", action="store_true", help="write the bundled ORTModule suites into DIR/suites")


def run(args: argparse.Namespace) -> int:
    if args.suites:
        target = args.folder / "suites"
        _copy(_bundled(), target)
        _suggest(target, "--rocm-emulate=4", "-m", "not nightly")
        print("These suites need torch and ONNX Runtime's training package; 'ortrocm doctor' checks for them.")
    else:
        _copy(PACKAGE / "starter", args.folder)
        _suggest(args.folder, "--rocm-emulate=2")
    return 0


def _copy(source: Path, target: Path) -> None:
    files = {target / path.relative_to(source): path.read_bytes() for path in _files(source)}
    try:
        present = [path for path in files if os.path.lexists(path)]
        changed = [str(path) for path in present if not path.is_file() or path.read_bytes() != files[path]]
        if changed:
            raise InputError(f"would overwrite {', '.join(changed)}; nothing was written. Name another folder")
        for path, content in files.items():
            if path not in present:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.write(content)
            print("kept " if path in present else "wrote", path)
    except OSError as error:
        raise InputError(f"{error.filename or target}: cannot be written: {error.strerror}") from None


def _suggest(folder: Path, *options: str) -> None:
    where = [] if folder == Path() else [str(folder)]
    print(f"\nTry it on the CPU: {shlex.join(['pytest', '-v', *where, *options])}")


def _bundled() -> Path:
    """The suites are inside the package in a wheel, and beside it in a checkout."""
    return PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent / "suites"


def _files(folder: Path) -> list[Path]:
    """Every file below ``folder``, but not the caches that installing or running it leaves."""
    found = []
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__pycache__")):
            found += _files(path) if path.is_dir() else [path]
    return found
