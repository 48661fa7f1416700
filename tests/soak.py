"""A seeded soak: concurrent pytest runs share eight emulated GPUs while ranks, keepers and pytest itself are killed.

    python tests/soak.py [--seed N] [--launches 200] [--runs 3]

Each rank holds a lock of the soak's own on each of its GPUs, and so does any daemon that it leaves. A rank that
finds another launch's lock there has been given a shared GPU.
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
time.sleep(0.1)
(home / "finished" / f"{name}-{rank}").touch()
"""
FATES = {"passes": 12, "daemon": 2, "raises": 1, "SIGKILL": 1, "SIGSEGV": 1, "hangs": 1}
BATCH = 10


def make_suite(rng, name):
    launcher = rng.choices(["direct", "mpirun", "torchrun", "deepspeed"], [10, 8, 1, 1])[0]
    gpus = rng.choice([1, 2, 4] if launcher != "direct" else [0, 1, 1, 2, 4, 8])
    ranks, fate = 1 if launcher == "direct" else gpus, rng.choices(list(FATES), list(FATES.values()))[0]
    keys = {"script": "../rank.py", "launcher": launcher, "gpus": gpus, "args": [name, fate, rng.randrange(ranks)]}
    keys |= {"timeout": 3 if fate == "hangs" else 300, "preload": rng.choice([[], ["json"]])}
    table = f"[suites.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return table, ranks, fate in ("passes", "daemon")


def kill_something(rng, run):
    """Returns what was killed."""
    target = rng.choice(["pytest", "descendant", "descendant"])
    with contextlib.suppress(psutil.Error, IndexError):
        process = psutil.Process(run.pid)
        victim = process if target == "pytest" else rng.choice(process.children(recursive=True))
        victim.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        return target
    return None


def one_after_another(home, seed, number, launches):
    """One of the concurrent users: pytest runs, some of them disturbed, until enough launches have started."""
    rng, tally, wrong, batch = random.Random(f"{seed}-{number}"), Counter(), [], 0
    (folder := home / f"user{number}").mkdir()
    while (started := len(list((home / "started").glob(f"u{number}_*")))) < launches:
        batch += 1
        suites = {name: make_suite(rng, name) for name in (f"u{number}_{batch}_{n}" for n in range(BATCH))}
        (folder / "suites.toml").write_text("".join(table for table, _, _ in suites.values()))
        report = folder / f"report{batch}"
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--rocm-emulate=8",
            f"--rocm-report={report}",
            f"--basetemp={report}-tmp",
        ]
        run, killed = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), None
        if rng.random() < 0.5:
            moment = started + rng.randrange(1, BATCH)
            while run.poll() is None and len(list((home / "started").glob(f"u{number}_*"))) < moment:
                time.sleep(0.01)
            killed = kill_something(rng, run)
            tally[f"kills of a {killed}"] += bool(killed)
        run.wait(900)
        if not (report / "report.json").exists():
            wrong += [] if killed == "pytest" else [f"run {number}.{batch} wrote no report"]
            continue
        for item in json.loads((report / "report.json").read_text())["items"]:
            name, passed = item["name"], item["outcome"] == "passed"
            _, ranks, should_pass = suites[name]
            finished = len(list((home / "finished").glob(f"{name}-*"))) == ranks
            tally[item["outcome"]] += 1
            if (passed and not (should_pass and finished)) or (should_pass and not passed and not killed):
                wrong.append(f"{name}: {item['outcome']} ({item['message']})")
    return tally, wrong


def survivors(home):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = process.environ().get("ORTROCM_LOCK_DIR") == str(home / "locks") and process.pid != os.getpid()
            found += [process] * ours
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"seed": 0, "launches": 200, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/tmp") as folder, ThreadPoolExecutor(args.runs) as pool:
        home = Path(folder)
        for name in ("held", "shared", "started", "finished", "tmp"):
            (home / name).mkdir()
        (home / "rank.py").write_text(RANK)
        os.environ.update(ORTROCM_LOCK_DIR=str(home / "locks"), ORTROCM_GRACE="0.5", TMPDIR=str(home / "tmp"))
        each = -(-args.launches // args.runs)
        results = list(pool.map(lambda number: one_after_another(home, args.seed, number, each), range(args.runs)))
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
