"""An exported gradient graph, run by a plain inference session, gives autograd's values."""

import onnxruntime
import pytest
import torch
from harness import toy
from harness.proof import expected_provider
from onnxruntime.training.experimental import export_gradient_graph


def squared_error(outputs, targets):
    return ((outputs - targets) ** 2).mean()


@pytest.mark.parametrize("frozen", [False, True], ids=["all_layers", "first_layer_frozen"])
def test_gradients_equal_autograd(tmp_path, frozen):
    model = toy.network("cpu")
    model[0].requires_grad_(not frozen)
    example, (inputs, targets) = toy.batches("cpu", steps=2)
    export_gradient_graph(model, squared_error, *example, tmp_path / "gradients.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "gradients.onnx", providers=[expected_provider()])
    session.disable_fallback()

    feeds = {"input": inputs, "labels": targets, **toy.weights(model)}
    values = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})
    actual = {output.name: torch.from_numpy(value) for output, value in zip(session.get_outputs(), values, strict=True)}

    expected = {"output": model(inputs), "loss": toy.backward(model, (inputs, targets), squared_error)}
    expected |= {f"{name}_grad": gradient for name, gradient in toy.gradients(model).items() if gradient is not None}
    assert session.get_providers()[0] == expected_provider()
    toy.assert_close(actual, expected)
