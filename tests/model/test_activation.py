import pytest
import torch
import torch.nn.functional as F

from megasel.config.reading import parse_config
from megasel.device.compiler import Compiler
from megasel.device.kernels import Kernels
from megasel.model.context import ModelContext
from megasel.model.mlp import Activation
from megasel.parallel.group import Group
from tests.ranks import words
from tests.steps import TINY


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16", "--fp64"])
@pytest.mark.quick
def test_gelu_through_a_sigmoid_is_torchs_tanh_form(precision):
    kernels = Kernels("cuda", Compiler(lambda graph, _: graph.forward))
    context = ModelContext.of(parse_config(words(TINY + precision)), 101, Group(), Group(), kernels)
    values = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-6e4, -1e-30, 300, 6e4])])
    x = values.to(context.dtype)[None]
    ours, eps = Activation(context)(x, None), torch.finfo(x.dtype).eps
    assert ours.dtype == x.dtype

    def error(form):
        exact = F.gelu(x.double(), approximate=form)
        return ((ours - exact).abs() / exact.abs().clamp(min=1)).max()

    assert error("tanh") <= 2 * eps
    assert error("none") > 4e-4
