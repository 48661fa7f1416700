"""A seeded soak: concurrent pytest runs share eight emulated GPUs while ranks, keepers and pytest itself are killed.

    python tests/soak.py [--seed N] [--launches 200] [--runs 3] [--launchers direct mpirun]

Each rank holds a lock of the soak's own on each of its GPUs, and so does any daemon that it leaves. A rank that
finds another launch's lock there has been given a shared GPU. The daemons have a session of their own, ignore
SIGTERM, and have none of the lease's descriptors.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

RANK = """
import fcntl, os, pathlib, signal, subprocess, sys, time
name, fate, victim = sys.argv[-3:]
home, rank = pathlib.Path(__file__).parent, os.environ["RANK"]
held = []
for key in [*os.environ["ORTROCM_DEVICES"].split(","), "port" + os.environ["MASTER_PORT"]]:
    if key:
        held.append(os.open(home / "held" / f"{key}@{os.environ['ORTROCM_OUTPUT_DIR'].replace('/', '_')}", os.O_CREAT))
        fcntl.flock(held[-1], fcntl.LOCK_SH)
        for other in (home / "held").glob(f"{key}@*"):
            with other.open() as file:
                if not os.path.sameopenfile(file.fileno(), held[-1]):
                    for attempt in range(20):  # another rank may be making this same test
                        try:
                            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                            break
                        except BlockingIOError:
                            time.sleep(0.005)
                    else:
                        (home / "shared" / f"{name}-{key}").touch()
(home / "started" / name).touch()
if rank == victim:
    if fate == "daemon":
        subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True, pass_fds=held)
    if fate in ("SIGKILL", "SIGSEGV"):
        os.kill(os.getpid(), getattr(signal, fate))
    if fate == "raises":
        raise ValueError
    if fate == "hangs":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
time.sleep(0.5 if fate == "daemon" and rank != victim else 0.1)  # so a daemon's rank ends before its launch
(home / "finished" / f"{name}-{rank}").touch()
"""
# A wrapper that leaves a daemon as its very first act. The daemon holds the soak's lock on the first GPU.
WRAPPER = """
(
    trap '' TERM
    for n in $(seq 3 99); do eval "exec $n>&-"; done
    exec 3>> "../held/${ORTROCM_DEVICES%%,*}@${ORTROCM_OUTPUT_DIR//\\//_}"
    flock --shared 3
    setsid sleep 600 &
)
exec "$@"
"""
LAUNCHERS = {"direct": 10, "mpirun": 8, "torchrun": 1, "deepspeed": 1}
TARGETS = {"pytest": 2, "descendant": 3, "keeper": 4, "keeper and fork server": 1, "keeper, fork server and pytest": 1}
FATES = {"passes": 10, "daemon": 3, "wrapped": 1, "raises": 1, "SIGKILL": 1, "SIGSEGV": 1, "hangs": 1}
BATCH = 10


def draw(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def make_suite(rng, name, launchers):
    """Its table in the manifest, its number of ranks, and whether it should pass."""
    launcher = draw(rng, {launcher: LAUNCHERS[launcher] for launcher in launchers})
    gpus = rng.choice([1, 2, 4] if launcher != "direct" else [0, 1, 1, 2, 4, 8])
    ranks = 1 if launcher == "direct" else gpus
    fate = draw(rng, FATES)
    args = [name, fate, str(rng.randrange(ranks))]
    keys = {"launcher": launcher, "gpus": gpus, "timeout": 3 if fate == "hangs" else 300}
    if fate == "wrapped":
        keys["command"] = ["bash", "../wrapper.sh", sys.executable, "../rank.py", *args]
    else:
        keys |= {"script": "../rank.py", "args": args, "preload": rng.choice([[], ["json"]])}
    table = f"[suites.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return table, ranks, fate in ("passes", "daemon", "wrapped")


def keepers_of(controller):
    """A keeper is a fork of a fork server that has a session of its own."""
    found = []
    for server in controller.children():
        for child in server.children():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if child.cmdline() == server.cmdline() and os.getsid(child.pid) == child.pid:
                    found.append(child)
    return found


def kill_something(rng, run):
    """Returns what was killed."""
    target = draw(rng, TARGETS)
    with contextlib.suppress(psutil.Error, IndexError):
        controller = psutil.Process(run.pid)
        if target in ("pytest", "descendant"):
            victim = controller if target == "pytest" else rng.choice(controller.children(recursive=True))
            victim.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            return target
        keeper = rng.choice(keepers_of(controller))
        named = {"fork server": keeper.parent(), "pytest": controller, "keeper": keeper}
        for name, victim in named.items():
            if name in target:
                victim.kill()
        return target
    return ""


def wrong_outcomes(home, items, suites, killed):
    wrong = []
    innocent = []
    for item in items:
        name = item["name"]
        _, ranks, should_pass = suites[name]
        finished = all((home / "finished" / f"{name}-{rank}").exists() for rank in range(ranks))
        line = f"{name}: {item['outcome']} ({item['message']})"
        if item["outcome"] == "passed" and not (should_pass and finished):
            wrong.append(line)
        elif item["outcome"] != "passed" and should_pass:
            innocent.append(line)
    if not killed:
        return wrong + innocent
    if killed == "keeper" and (len(innocent) > 1 or not all("keeper process was killed" in line for line in innocent)):
        return wrong + innocent
    return wrong


def one_after_another(home, args, number):
    """One of the concurrent users: pytest runs, some of them disturbed, until enough launches have started."""
    rng = random.Random(f"{args.seed}-{number}")
    tally = Counter()
    wrong = []
    folder = home / f"user{number}"
    folder.mkdir()
    batch = 0
    while len(os.listdir(home / "started")) < args.launches:
        batch += 1
        suites = {
            name: make_suite(rng, name, args.launchers) for name in (f"u{number}_{batch}_{n}" for n in range(BATCH))
        }
        (folder / "suites.toml").write_text("".join(table for table, _, _ in suites.values()))
        report = folder / f"report{batch}"
        options = ["--rocm-emulate=8", f"--rocm-report={report}", f"--basetemp={report}-tmp"]
        run = subprocess.Popen([sys.executable, "-m", "pytest", *options], cwd=folder, stdout=subprocess.DEVNULL)
        killed = ""
        if rng.random() < 0.7:
            moment = rng.randrange(1, BATCH)
            while run.poll() is None and sum((home / "started" / name).exists() for name in suites) < moment:
                time.sleep(0.02)
            time.sleep(rng.choice([0, 0, 0.2]))
            killed = kill_something(rng, run)
        if killed:
            tally[f"kills of {killed}"] += 1
        run.wait(900)
        if (report / "report.json").exists():
            items = json.loads((report / "report.json").read_text())["items"]
            tally.update(item["outcome"] for item in items)
            wrong += wrong_outcomes(home, items, suites, killed)
        elif "pytest" not in killed:
            wrong.append(f"run {number}.{batch} wrote no report")
    return tally, wrong


def survivors(home):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("ORTROCM_LOCK_DIR") == str(home / "locks") and process.pid != os.getpid():
                found.append(process)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"seed": 0, "launches": 200, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--launchers", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/tmp") as folder, ThreadPoolExecutor(args.runs) as pool:
        home = Path(folder)
        for name in ("held", "shared", "started", "finished", "tmp"):
            (home / name).mkdir()
        (home / "rank.py").write_text(RANK)
        (home / "wrapper.sh").write_text(WRAPPER)
        os.environ.update(ORTROCM_LOCK_DIR=str(home / "locks"), ORTROCM_GRACE="0.5", TMPDIR=str(home / "tmp"))
        results = list(pool.map(lambda number: one_after_another(home, args, number), range(args.runs)))
        _, left = psutil.wait_procs(survivors(home), timeout=30)
        for process in left:
            print("survivor:", process.cmdline())
            process.kill()
        shared, wrong = os.listdir(home / "shared"), [line for _, lines in results for line in lines]
        print(*shared, *wrong, dict(sum((tally for tally, _ in results), Counter())), sep="\n")
        launches = len(os.listdir(home / "started"))
    print(
        f"{launches} launches: {len(shared)} shared GPUs or ports, {len(left)} survivors, {len(wrong)} wrong outcomes"
    )
    return bool(shared or left or wrong)


if __name__ == "__main__":
    sys.exit(main())
