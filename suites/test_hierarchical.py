"""HierarchicalORTModule wraps the largest submodules that export, and leaves the rest to PyTorch."""

import pytest
from harness import toy
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule
from onnxruntime.training.ortmodule.experimental.hierarchical_ortmodule import HierarchicalORTModule
from torch import nn


def partly_exportable(device):
    first, second, third, last = toy.network(device)
    return nn.Sequential(nn.Sequential(first, second), nn.Sequential(third, toy.Unexportable()), last)


def wrapped_paths(module, path=()):
    if isinstance(module, ORTModule):
        return [path]
    return [found for index, child in enumerate(module.children()) for found in wrapped_paths(child, (*path, index))]


@pytest.mark.parametrize(
    ("build", "wrapped"),
    [(toy.network, [()]), (partly_exportable, [(0,), (1, 0), (2,)])],
    ids=["whole_model", "around_an_unexportable_layer"],
)
def test_wraps_what_exports(device, build, wrapped):
    data = toy.batches(device)
    model = HierarchicalORTModule(build(device))
    reference = build(device)

    with ort_runs(len(data) * len(wrapped)):
        losses = toy.train(model, toy.adam(model), data)

    (root,) = model.children()
    assert wrapped_paths(root) == wrapped
    toy.assert_close(losses, toy.train(reference, toy.adam(reference), data))
    toy.assert_close(list(model.parameters()), list(reference.parameters()))
