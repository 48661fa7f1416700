"""Proof that ONNX Runtime did the work: after a fallback to PyTorch, every number would still be right."""

import os
from contextlib import contextmanager
from unittest import mock

from onnxruntime.training.ortmodule._execution_agent import InferenceAgent, TrainingAgent

PROVIDERS = {"rocm": "ROCMExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


def expected_provider():
    return PROVIDERS[os.environ["ORTROCM_BACKEND"]]


@contextmanager
def ort_runs(steps=0, *, evaluations=0):
    """Fail unless ORTModule runs exactly this many passes inside the block, all on the expected provider.

    A step is a forward and a backward pass. An evaluation is a forward pass without gradients.
    """
    with (
        _providers_of(TrainingAgent, "run_forward") as forward,
        _providers_of(TrainingAgent, "run_backward") as backward,
        _providers_of(InferenceAgent, "run_forward") as evaluation,
    ):
        yield
    ran = (len(forward), len(backward), len(evaluation))
    expected = (steps, steps, evaluations)
    assert ran == expected, f"ONNX Runtime ran {ran} forward, backward and evaluation passes instead of {expected}"
    strays = {*forward, *backward, *evaluation} - {expected_provider()}
    assert not strays, f"ONNX Runtime ran on {', '.join(strays)} instead of {expected_provider()}"


@contextmanager
def _providers_of(agent_class, method):
    """Yield a list that gains the session's first provider whenever a call of the method returns."""
    providers = []
    original = getattr(agent_class, method)

    def observed(agent, *args, **kwargs):
        result = original(agent, *args, **kwargs)
        providers.append(agent._inference_session.get_providers()[0])
        return result

    with mock.patch.object(agent_class, method, observed):
        yield providers
