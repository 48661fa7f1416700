"""Options that ORTModule loads from JSON change what it does."""

import json

import onnx
import pytest
from harness import toy
from harness.proof import ort_runs
from onnxruntime.training import ortmodule
from onnxruntime.training.ortmodule import ORTModule
from onnxruntime.training.ortmodule._fallback import ORTModuleONNXModelException
from onnxruntime.training.ortmodule.experimental.json_config import load_from_json

OLDER_OPSET = ortmodule.ONNX_OPSET_VERSION - 2


@pytest.fixture
def configured(tmp_path):
    """Wraps a model, and loads each set of options into it from a file."""

    def configure(model, *option_sets):
        wrapped = ORTModule(model)
        for options in option_sets:
            (tmp_path / "options.json").write_text(json.dumps(options))
            load_from_json(wrapped, tmp_path / "options.json")
        return wrapped

    return configure


@pytest.fixture
def saving(tmp_path, monkeypatch):
    """Options that save the training graphs into tmp_path."""
    monkeypatch.setenv("ORTMODULE_SAVE_ONNX_PATH", "")  # loading overwrites it, and this undoes that afterwards
    return lambda prefix: {"DebugOptions": {"SaveONNX": True, "ONNXPrefix": prefix, "SaveONNXPath": str(tmp_path)}}


def saved_graph(folder, prefix, model, device):
    """Check that the model trains as PyTorch does, and return the graph that it saved meanwhile."""
    data = toy.batches(device)
    with ort_runs(len(data)):
        toy.train(model, toy.adam(model), data)
    toy.assert_same_weights(model, toy.trained_by_pytorch(device, data))
    return onnx.load(folder / f"{prefix}_optimized_training.onnx")


@pytest.mark.parametrize("opset", [ortmodule.ONNX_OPSET_VERSION, OLDER_OPSET], ids=["default", "older"])
def test_opset(device, tmp_path, configured, saving, opset):
    model = configured(toy.network(device), {"OnnxOpsetVersion": opset, **saving("run")})
    graph = saved_graph(tmp_path, "run", model, device)
    assert {entry.version for entry in graph.opset_import if not entry.domain} == {opset}


@pytest.mark.parametrize("skip", ["SKIP_CHECK_DISABLED", "SKIP_CHECK_BUILD_GRADIENT"])
def test_only_a_checked_graph_is_rebuilt_for_a_new_gradient(device, configured, skip):
    inputs, targets = toy.batches(device)[0]
    ours, theirs = (inputs.clone().requires_grad_() for _ in range(2))
    model = configured(toy.network(device), {"SkipCheck": [skip]})

    with ort_runs(2):
        toy.backward(model, (inputs, targets))
        toy.backward(model, (ours, targets))

    toy.backward(toy.network(device), (theirs, targets))
    toy.assert_close(ours.grad, theirs.grad if skip == "SKIP_CHECK_DISABLED" else None)


def test_later_file_wins(device, tmp_path, configured, saving):
    saved_graph(tmp_path, "second", configured(toy.network(device), saving("first"), saving("second")), device)
    assert not list(tmp_path.glob("first*"))


def test_fallback_policy(device, configured):
    def unexportable():
        return toy.network(device).append(toy.Unexportable())

    batch = toy.batches(device)[0]
    lenient = configured(unexportable(), {"FallbackPolicy": ["FALLBACK_UNSUPPORTED_ONNX_MODEL"]})
    with ort_runs(0):
        toy.assert_close(toy.backward(lenient, batch), toy.backward(unexportable(), batch))

    strict = configured(unexportable(), {"FallbackPolicy": ["FALLBACK_DISABLE"]})
    with pytest.raises(ORTModuleONNXModelException):
        toy.backward(strict, batch)
