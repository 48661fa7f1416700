"""ORTModule falls back to PyTorch when its policy covers the problem, and raises when it does not."""

from types import SimpleNamespace

import pytest
import torch
from harness import toy
from harness.proof import ort_runs
from onnxruntime.training import ortmodule
from onnxruntime.training.ortmodule import ORTModule, _fallback
from torch import nn


class Boxing(nn.Module):
    """Returns an object that ORTModule cannot take apart."""

    def forward(self, inputs):
        return SimpleNamespace(value=inputs)


def on_two_devices(model):
    model[-1].spare = nn.Parameter(torch.empty(1, device="meta"))
    return model


# For each policy: what gives a model the problem that the policy covers, and the error without it.
PROBLEMS = {
    "UNSUPPORTED_DEVICE": (on_two_devices, _fallback.ORTModuleDeviceException),
    "UNSUPPORTED_DATA": (lambda model: model.append(Boxing()), _fallback.ORTModuleIOError),
    "UNSUPPORTED_TORCH_MODEL": (nn.DataParallel, _fallback.ORTModuleTorchModelException),
    "UNSUPPORTED_ONNX_MODEL": (lambda model: model.append(toy.Unexportable()), _fallback.ORTModuleONNXModelException),
}


@pytest.fixture
def use_policy(monkeypatch):
    return lambda name: monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", f"FALLBACK_{name}")


def loss_fn(outputs, targets):
    return nn.functional.mse_loss(getattr(outputs, "value", outputs), targets)


def assert_trains_as_pytorch(device, spoil, steps_in_ort):
    data = toy.batches(device)
    model = ORTModule(spoil(toy.network(device)))
    reference = spoil(toy.network(device))
    with ort_runs(steps_in_ort):
        losses = toy.train(model, toy.adam(model), data, loss_fn)
    toy.assert_close(losses, toy.train(reference, toy.adam(reference), data, loss_fn))


@pytest.mark.parametrize("policy", ["DISABLE", "FORCE_TORCH_FORWARD"])
def test_supported_model_stays_in_ort(device, use_policy, policy):
    use_policy(policy)
    assert_trains_as_pytorch(device, nn.Sequential, steps_in_ort=toy.STEPS)


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("policy", ["matching", "FORCE_TORCH_FORWARD", "FORCE_TORCH_BACKWARD"])
def test_falls_back(device, use_policy, policy, problem):
    use_policy(problem if policy == "matching" else policy)
    spoil, _ = PROBLEMS[problem]
    assert_trains_as_pytorch(device, spoil, steps_in_ort=0)


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("policy", ["other", "DISABLE"])
def test_raises(device, use_policy, policy, problem):
    use_policy(next(name for name in PROBLEMS if name != problem) if policy == "other" else policy)
    spoil, error = PROBLEMS[problem]
    with pytest.raises(error):
        toy.backward(ORTModule(spoil(toy.network(device))), toy.batches(device)[0], loss_fn)


def test_bad_initialization(device, use_policy, monkeypatch):
    # ORTModule leaves this behind when its import finds no compiled extensions.
    monkeypatch.setattr(ortmodule, "_FALLBACK_INIT_EXCEPTION", _fallback.ORTModuleInitException("no extensions"))
    use_policy("BAD_INITIALIZATION")
    assert_trains_as_pytorch(device, nn.Sequential, steps_in_ort=0)

    use_policy("UNSUPPORTED_DATA")
    with pytest.raises(_fallback.ORTModuleInitException):
        ORTModule(toy.network(device))


@pytest.mark.parametrize("retry", [True, False], ids=["retry", "no_retry"])
def test_only_retry_returns_to_ort(device, use_policy, monkeypatch, retry):
    use_policy("UNSUPPORTED_ONNX_MODEL")
    monkeypatch.setenv("ORTMODULE_FALLBACK_RETRY", str(retry))
    batch = toy.batches(device)[0]
    layers = toy.network(device).append(toy.Unexportable())
    model = ORTModule(layers)
    with ort_runs(0):
        toy.backward(model, batch)

    del layers[-1]
    with ort_runs(1 if retry else 0):
        loss = toy.backward(model, batch)

    toy.assert_close(loss, toy.backward(toy.network(device), batch))
