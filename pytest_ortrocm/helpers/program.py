"""Turning a fresh fork into the rank: its variables and logs, then the user's program."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys

from pytest_ortrocm.helpers import processes
from pytest_ortrocm.protocol import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn

    from pytest_ortrocm.helpers.preload import Warmth
    from pytest_ortrocm.protocol.channel import Message
else:
    import _signal as signal

NO_DEBUGGER = (
    "a debugger cannot run here, because ranks have no terminal. Print with -s, show variables with --showlocals, "
    "or debug a script with: ortrocm exec --gpus 1 -- python -m pdb SCRIPT"
)
_MAX_TEXT = 2**16
_getpid = os.getpid  # a test may replace it


class Rank:
    """This process, as its launch knows it."""

    def __init__(self, plan: Message, number: int, warmth: Warmth | None) -> None:
        self.plan = plan
        self.number = number
        self.warmth = warmth
        self.gpus = 0 if os.environ["ORTROCM_BACKEND"] == "cpu" else len(os.environ["ORTROCM_DEVICES"].split(","))
        self._pid = _getpid()
        self._stacks = os.open(f"{plan['control']}/stacks-{number}", os.O_WRONLY | os.O_APPEND)

    @property
    def forked(self) -> bool:
        """Whether this is a fork that user code made, and not the rank itself."""
        return _getpid() != self._pid

    def report(self, event: str, **facts: object) -> None:
        if not self.forked:
            channel.report(self.plan["control"], f"rank-{self.number}", event, **facts)

    def fail(self, message: str, detail: str = "", where: str = "") -> None:
        self.report("failed", message=clip(message, 2000), detail=clip(detail), where=where)

    def show_stacks_on_faults(self) -> None:
        faulthandler.enable(self._stacks)
        faulthandler.register(processes.DUMP_SIGNAL, self._stacks)

    def check_devices(self, *, final: bool) -> str | None:
        """Why this rank did not use what it was given. Only a ``final`` check may start the GPU runtime."""
        if self.gpus and (cuda := getattr(sys.modules.get("torch"), "cuda", None)):
            seen = cuda.device_count() if not final or cuda.is_available() else 0
            if seen != self.gpus:
                build = getattr(sys.modules["torch"], "__version__", "")
                return (
                    f"holds {self.gpus} GPU{'s' * (self.gpus > 1)}, but torch {build} sees {seen}, so its work "
                    "may have run on the CPU; run `ortrocm doctor`"
                )
        mpi = sys.modules.get("mpi4py.MPI") if self.plan["launcher"] == "mpirun" else None
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size != self.plan["ranks"]:
            return (
                f"is one of {self.plan['ranks']} ranks, but mpi4py sees {mpi.COMM_WORLD.size}: mpi4py and mpirun "
                "come from different MPI builds; run `ortrocm doctor`"
            )
        return None


current: Rank | None = None


def clip(text: str, limit: int = _MAX_TEXT) -> str:
    text = text if type(text) is str else "".join(text)  # marshal refuses subclasses
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"


def run(plan: Message, number: int, env: Message, warmth: Warmth | None) -> NoReturn:
    global current
    local_ranks = plan["ranks"] // plan["nodes"]
    # The masks among these undo whatever the launcher made of them.
    os.environ.update(env, RANK=str(number), LOCAL_RANK=str(number % local_ranks), WORLD_SIZE=str(plan["ranks"]))
    os.environ.update(LOCAL_WORLD_SIZE=str(local_ranks), ORTROCM_OUTPUT_DIR=plan["output_dir"])
    os.chdir(plan["cwd"])
    if plan["logs"]:
        logs = [f"{plan['logs']}/rank-{number}.{stream}.log" for stream in ("stdout", "stderr")]
        for standard, path in enumerate([os.devnull, *logs]):
            fd = os.open(path, os.O_WRONLY | os.O_APPEND if standard else os.O_RDONLY)
            os.dup2(fd, standard)
            os.close(fd)
    current = rank = Rank(plan, number, warmth)
    program = plan["program"]
    words = [*program["words"], *program["rank_words"][number]]
    if not program["python"]:
        _execute(rank, words)
    if program["local_rank"]:
        words.insert(1, f"--local_rank={number % local_ranks}")
    if warmth:
        warmth.thaw()
        if plan["time_imports"]:
            from pytest_ortrocm.helpers.slow_imports import report_slow_imports

            report_slow_imports(rank)
    if plan["logs"]:
        rank.show_stacks_on_faults()
        sys.breakpointhook = _refuse_debugger
    if coverage := start_coverage(plan["coverage"]):
        atexit.register(coverage.save)
        atexit.register(coverage.stop)
    _interpret(rank, words)


def _refuse_debugger(*_args: object, **_options: object) -> NoReturn:
    raise RuntimeError(NO_DEBUGGER)


def _execute(rank: Rank, words: list[str]) -> NoReturn:
    for number in processes.IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        rank.fail(f"cannot run {words[0]}: {error.strerror}")
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _interpret(rank: Rank, words: list[str]) -> NoReturn:
    """Failures are reported before the exit handlers run, because MPI_Finalize waits there for the other ranks."""
    try:
        run_as_main(words)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            rank.fail(f"exited with code {stop.code:d}" if isinstance(stop.code, int) else f"exited: {stop.code}")
            raise
    except BaseException as error:
        _report_exception(rank, error)
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
    if blind := rank.check_devices(final=True):
        rank.fail(blind)
    rank.report("finished")
    raise SystemExit(0)


def _report_exception(rank: Rank, error: BaseException) -> None:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    error = error.with_traceback(frames)
    where = "".join(f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(frames)[-1:])
    rank.fail(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)), where)
    sys.excepthook(type(error), error, frames)


def search_folder(words: list[str], cwd: str) -> str | None:
    """What ``python WORDS`` puts first in ``sys.path``."""
    beside_script = os.path.dirname(os.path.realpath(os.path.join(cwd, words[0])))
    return {"-P": None, "-m": cwd, "-c": ""}.get(words[0], beside_script)


def enter_path(folder: str | None) -> None:
    if folder is not None and not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


def run_as_main(words: list[str]) -> None:
    """Do what ``python WORDS`` does, for a script, ``-m MODULE`` or ``-c CODE``, with or without ``-P``."""
    enter_path(search_folder(words, os.getcwd()))
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = sys.modules["builtins"]
    sys.orig_argv = [sys.executable, *words]
    if words[0] == "-P":
        words = words[1:]
    if words[0] == "-m":
        import runpy

        sys.argv[:] = ["-m", *words[2:]]
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
    elif words[0] == "-c":
        sys.argv[:] = ["-c", *words[2:]]
        exec(compile(words[1], "<string>", "exec", dont_inherit=True), vars(main))
    else:
        sys.argv[:] = words
        main.__file__ = os.path.abspath(words[0])
        with open(main.__file__, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))


def start_coverage(settings: Message | None) -> Any:
    """Measure into a file of this process's own, which pytest-cov combines with the rest."""
    if not settings:
        return None
    from coverage import Coverage

    cwd = os.getcwd()
    os.chdir(settings["root"])  # relative paths in its settings start there
    coverage = Coverage(data_suffix=True, **settings["arguments"])
    coverage.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"])
    coverage.start()
    os.chdir(cwd)
    return coverage
