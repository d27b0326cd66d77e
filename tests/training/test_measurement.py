"""The points that a GPU's memory timeline gets within each pass."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from megasel.training.measurement import sampling_each_layer


class LayerWithFc2(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc2 = nn.Linear(2, 2)

    def forward(self, x):
        return x + self.fc2(x)


@pytest.mark.quick
@pytest.mark.parametrize("make_layer", [LayerWithFc2, nn.Tanh])
def test_any_kind_of_layer_is_sampled_once_in_each_pass(make_layer):
    layer = make_layer()
    chunk = SimpleNamespace(layers={"0": layer})
    sample = Mock()
    x = torch.ones(2, requires_grad=True)
    with sampling_each_layer([chunk], sample):
        output = layer(x)
        assert sample.call_count == 1
        output.sum().backward()
        assert sample.call_count == 2
    layer(x).sum().backward()
    assert sample.call_count == 2
