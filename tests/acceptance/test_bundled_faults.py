"""The bundled suites fail when their subject is broken. Each fault is planted in a copy, and run by the real plugin."""

import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from importlib.util import find_spec

import pytest
from harness import ROOT

pytestmark = [
    pytest.mark.skipif(
        not all(map(find_spec, ("torch", "onnxruntime", "fairscale"))), reason="needs the stack of `make setup`"
    ),
    pytest.mark.xdist_group("bundled"),  # so that only one worker makes the run
]

FORCED_FALLBACK = """
import os
from unittest import mock

os.environ["ORTMODULE_FALLBACK_POLICY"] = "FALLBACK_FORCE_TORCH_FORWARD"
mock.patch("torch.onnx.export", side_effect=RuntimeError("planted")).start()
"""

# The suite, the case, code that is appended to the suite's file, and what the failure must say.
FAULTS = {
    "no_gradient_sync": (
        "ddp",
        "test_training_equals_one_process",
        "DistributedDataParallel.require_backward_grad_sync = property(lambda self: False, lambda self, value: None)",
        "differ from rank 0's",
    ),
    "no_optimizer_state_restored": (
        "checkpoint",
        "test_resuming_equals_never_stopping",
        "torch.optim.Adam.load_state_dict = lambda self, state: None",
        "Tensor-likes are not close",
    ),
    "forced_fallback": (
        "autograd",
        "test_function_equals_pytorch[several_outputs]",
        FORCED_FALLBACK,
        "ONNX Runtime ran (0, 0, 0)",
    ),
}

# Appended to the onnxblock suite: its ranks then believe that they have an AMD GPU.
ON_ROCM = """
@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("ORTROCM_BACKEND", "rocm")
    return torch.device("cuda", 0)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run for all the faults, so that they share a warm parent. Gives its JUnit cases and its output."""
    folder = tmp_path_factory.mktemp("faults")
    shutil.copytree(ROOT / "suites", folder / "suites")
    for suite, _, code, _ in FAULTS.values():
        with open(folder / "suites" / f"test_{suite}.py", "a") as file:
            file.write(f"\n{code}\n")
    with open(folder / "suites/test_onnxblock.py", "a") as file:
        file.write(ON_ROCM)
    cases = [f"suites/suites.toml::{suite}::{case}" for suite, case, *_ in FAULTS.values()]
    cases.append("suites/suites.toml::onnxblock::test_sgd")
    env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "--rocm-emulate=4", "--rocm-strict", "--junitxml=junit.xml", *cases],
        cwd=folder,
        env={**env, "ORTROCM_LOCK_DIR": str(folder / "locks")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == pytest.ExitCode.TESTS_FAILED, process.stdout + process.stderr
    return list(ET.parse(folder / "junit.xml").iter("testcase")), process.stdout


@pytest.mark.parametrize("fault", FAULTS)
def test_suite_catches(run, fault):
    _, case, _, message = FAULTS[fault]
    entries, _ = run
    (failure,) = [found for entry in entries if entry.get("name").endswith(case) for found in entry.iter("failure")]
    assert message in f"{failure.get('message')} {failure.text}"


def test_on_rocm_the_training_api_runs_on_the_cpu_and_says_so(run):
    entries, output = run
    (entry,) = [entry for entry in entries if entry.get("name").endswith("test_sgd")]
    assert not {child.tag for child in entry} & {"failure", "error", "skipped"}
    assert "takes no ROCm device, so this ran on the CPU provider" in output
