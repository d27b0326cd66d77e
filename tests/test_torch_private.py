"""Each of these fails if torch changes a private API under megasel."""

import re
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.flop_counter import FlopCounterMode

from megasel import torch_private
from megasel.device.memory import MemoryMeter, minus_safety_margin, usable_bytes
from megasel.recompute.allocations import Allocations
from megasel.recompute.capture.head import lazy  # noqa: F401  It registers a kernel.
from tests.ranks import ROOT, on_ranks

CPU = torch.device("cpu")
MEBIBYTE = 1 << 20


@pytest.mark.quick
def test_no_other_module_uses_a_private_torch_name():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    users = {p.name for p in (ROOT / "megasel").rglob("*.py") if private.search(p.read_text())}
    assert users == {"torch_private.py"}


def test_versions_advance_through_detached_views():
    tensor = torch.ones(2)
    before = torch_private.version_of(tensor)
    torch_private.scale_in_place([tensor.detach()[:1]], 3)
    assert tensor.tolist() == [3, 1]
    tensor.detach()[:1].add_(1)
    assert torch_private.version_of(tensor) > before


def test_matmuls_count_flops_pointwise_ops_bytes_and_views_nothing():
    a, b, total = (torch.empty(shape, device="meta") for shape in ((3, 5), (5, 7), (3, 7)))
    with Allocations([]) as allocations:
        total.addmm_(a, b)
        a.t().contiguous()
    assert (allocations.work.flops, allocations.work.moved) == (2 * 3 * 5 * 7, 2 * a.nbytes)


def test_flash_attention_on_meta_saves_no_s_by_s_tensor():
    q, k, v = (torch.empty(2, 4, 512, 16, device="meta", requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: None):
        torch_private.flash_attention_on_meta(q, k, v)
    log_sum_exp = 2 * 4 * 512 * 4
    assert 0 <= sum(saved) - (4 * q.nbytes + log_sum_exp) < 64


def test_grouped_flash_attention_counts_the_flops_of_all_heads():
    q, k, v = (torch.empty(1, n, 64, 16, device="meta", requires_grad=True) for n in (4, 2, 2))
    with Allocations([]) as allocations:
        torch_private.flash_attention_on_meta(q, k, v).backward(q)
    # Two matmuls forward; five backward, of which one rebuilds the scores.
    assert allocations.work.flops == 7 * 2 * 4 * 64 * 64 * 16


def test_the_meter_sees_old_tensors_brief_ones_and_other_threads():
    with closing(MemoryMeter(CPU)) as meter:
        held = [torch.empty(MEBIBYTE, dtype=torch.uint8)]
        with meter.record(timeline=True) as memory:
            torch.empty(3 * MEBIBYTE, dtype=torch.uint8)
        assert 0 <= memory.peak_bytes - 4 * MEBIBYTE < 64
        assert max(live for _, live in memory.timeline) == memory.peak_bytes
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join()
        assert meter.live_bytes() == 0


def test_auto_budgets_leave_a_margin_and_share_the_host():
    assert minus_safety_margin(72 << 30) == 66 << 30
    assert 0 < usable_bytes(CPU, 8) < usable_bytes(CPU, 1) / 4


def test_an_assertion_on_the_device_fails_with_its_message():
    torch_private.assert_on_device(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="does not hold"):
        torch_private.assert_on_device(torch.tensor(False), "does not hold")


def test_keeping_the_gpu_busy_reaches_torchs_kernel(monkeypatch):
    cycles = []
    monkeypatch.setattr(torch._C, "_cuda_sleep", cycles.append, raising=False)
    torch_private.keep_gpu_busy(5)
    assert cycles == [5]


class Listener(torch_private.TransparentMode):
    """Notes the name of each operator that it sees."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def seen_in_backward(look, **options):
    """What `look()` returns within a backward pass that has these options."""
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(look()))
    (leaf * 2).backward(**options)
    return seen[0]


def rewrap_a_shard():
    like = DTensor.from_local(torch.zeros(2, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
    shard = torch.ones(2, 3)
    wrapped = torch_private.with_shard(like)(shard)
    is_alike = (wrapped.placements, wrapped.shape) == (like.placements, like.shape)
    return is_alike and torch_private.shard_of(wrapped) is shard


def test_another_shard_is_wrapped_like_the_first():
    assert all(on_ranks(1, rewrap_a_shard))


def test_a_watch_moves_nothing_and_is_hidden_from_modes():
    tensor = torch.arange(4.0)
    address = tensor.data_ptr()
    with Listener() as listener:
        torch_private.watcher()(tensor)
    assert torch_private.is_untouched(tensor)
    assert (tensor.data_ptr(), tensor.tolist(), listener.names) == (address, [0, 1, 2, 3], [])
    with pytest.raises(RuntimeError):
        torch_private.watcher()(torch.from_numpy(np.zeros(4)))


@pytest.mark.parametrize("touch", [torch.Tensor.data_ptr, torch.Tensor.numpy, torch.Tensor.zero_])
def test_a_storage_is_untouched_until_someone_may_write_to_any_view_of_it(touch):
    tensor = torch.ones(4, 4)
    assert not torch_private.is_untouched(tensor)
    torch_private.watcher()(tensor)
    (tensor @ tensor.t() + tensor).sum()
    assert torch_private.is_untouched(tensor)
    touch(tensor[1:])
    assert not torch_private.is_untouched(tensor)


def test_views_count_among_the_tensors_that_share_a_storage():
    tensors = [torch.ones(4)]
    storage = tensors[0].untyped_storage()
    tensors.append(tensors[0].detach())
    for count in (2, 1):
        assert torch_private.tensors_sharing(storage) == count
        tensors.pop()
    assert torch_private.tensors_sharing(storage) == 0


def test_functions_are_intercepted_even_through_an_apply_that_was_looked_up_before():
    double, functions = Double.apply, []

    def intercept(apply, *args):
        functions.append(apply.__self__)
        return apply(*args)

    leaf = torch.ones((), requires_grad=True)
    with torch_private.intercepting_functions(intercept):
        doubled = double(leaf)
    double(doubled).backward()
    assert (functions, leaf.grad) == ([Double], 4)


def test_an_operators_kernel_does_what_the_operator_does():
    assert torch_private.kernel_of(torch.ops.aten.add.Tensor)(torch.ones(()), 2, alpha=3) == 7


def test_resizes_are_announced_beforehand():
    storage, sizes = torch.ones(4).untyped_storage(), []
    with torch_private.announcing_resizes(lambda each: sizes.append(each.nbytes())):
        storage.resize_(0)
    storage.resize_(8)
    assert (sizes, storage.nbytes()) == ([16], 8)


def test_fake_tensors_are_recognised():
    with FakeTensorMode():
        assert torch_private.is_faking()
    assert not torch_private.is_faking()


def test_the_compiler_does_not_enter_a_transparent_mode():
    graphs = []
    compiled = torch.compile(
        lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    with Listener() as listener:
        compiled(torch.zeros(()))
    assert (len(graphs), listener.names[-1]) == (1, "sin")


def test_the_innermost_mode_can_be_suspended():
    tensor = torch.ones(2)
    with Listener() as outer, Listener() as inner:
        with torch_private.suspending_mode():
            tensor.sin()
        tensor.cos()
    assert (outer.names, inner.names) == (["sin", "cos"], ["cos"])


def test_a_saved_output_is_told_from_a_saved_input():
    hidden, seen = torch.ones(2, requires_grad=True) + 1, []
    note = lambda tensor: seen.append(torch_private.is_output_of_saving_node(tensor))  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        hidden.sin()
        hidden.exp()
    assert seen == [False, True]


def test_ops_can_be_hidden_from_modes():
    tensor = torch.ones(2)
    with Listener() as listener:
        with torch_private.without_modes():
            tensor.sin()
        tensor.cos()
    assert listener.names == ["cos"]


def test_active_modes_are_listed_from_the_outermost():
    before = torch_private.active_modes()
    with Listener() as outer, Listener() as inner:
        assert torch_private.active_modes() == [*before, outer, inner]


def test_the_innermost_mode_is_the_last_that_was_entered():
    before = torch_private.innermost_mode()
    with Listener(), Listener() as inner:
        assert torch_private.innermost_mode() is inner
    assert torch_private.innermost_mode() is before


@pytest.mark.quick
def test_a_mode_is_made_the_outermost_from_inside_others_and_taken_out_again():
    mode = Listener()
    before = torch_private.active_modes()
    with Listener() as outer, Listener() as inner:
        for _ in range(2):
            torch_private.set_outermost_mode(mode, True)
            assert torch_private.active_modes() == [mode, *before, outer, inner]
        torch_private.set_outermost_mode(mode, False)
        assert torch_private.active_modes() == [*before, outer, inner]


def test_the_outermost_mode_does_not_change_under_inference_mode():
    mode = Listener()
    with torch.inference_mode():
        torch_private.set_outermost_mode(mode, True)
    assert mode not in torch_private.active_modes()


def test_a_node_gets_the_number_that_was_next():
    number = torch_private.next_node_number()
    assert torch_private.node_number_of(torch.ones(2, requires_grad=True).sin().grad_fn) == number


def test_a_node_has_taken_its_number_by_the_time_that_it_saves_its_output():
    numbers = []

    def pack(_tensor):
        numbers.append(torch_private.next_node_number() - 1)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        result = torch.ones(2, requires_grad=True).tanh()
    assert numbers == [torch_private.node_number_of(result.grad_fn)]


def test_backward_passes_the_lasting_node_of_a_view_that_is_changed_in_place():
    view, passed = (torch.ones(4, requires_grad=True) * 2).view(2, 2), []
    view.grad_fn.register_prehook(lambda _: passed.append("its own"))
    torch_private.lasting_node(view).register_prehook(lambda _: passed.append("lasting"))
    view.add_(1).sum().backward()
    assert passed == ["lasting"]


def test_weights_are_parameters_and_their_views():
    weight = nn.Parameter(torch.ones(2, 2))
    assert all(map(torch_private.is_weight, [weight, weight.t(), weight.t()[0]]))
    assert not any(map(torch_private.is_weight, [weight * 2, torch.ones(2).requires_grad_()]))


def test_kernel_settings_are_those_of_the_public_switches():
    def switches():
        backends = torch.backends
        kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
        enabled = backends.mkldnn.enabled, backends.cudnn.enabled
        return torch.get_default_dtype(), *enabled, tuple(each.fp32_precision for each in kernels)

    before = torch_private.KernelSettings.current()
    assert before == switches()
    other = torch_private.KernelSettings(torch.float64, False, False, ("tf32", "ieee", "bf16"))
    try:
        other.put_in_force()
        assert switches() == other == torch_private.KernelSettings.current()
    finally:
        before.put_in_force()
    assert switches() == before


def test_each_backward_pass_has_a_number_of_its_own():
    first, second = (seen_in_backward(torch_private.backward_number) for _ in range(2))
    assert torch_private.backward_number() == -1 < first < second


def test_a_backward_pass_says_whether_it_keeps_its_graph():
    assert seen_in_backward(torch_private.retains_graph, retain_graph=True)
    assert not seen_in_backward(torch_private.retains_graph)
    assert torch_private.retains_graph()


def test_transforms_of_torch_func_are_noticed():
    assert torch.func.vmap(lambda x: x * torch_private.is_in_functorch())(torch.ones(1))
    assert not torch_private.is_in_functorch()


def test_a_function_that_is_never_traced_learns_its_callers_backend_and_options():
    found = []

    @torch_private.never_traced("it is a test")
    def look():
        frame_compiler = torch_private.set_frame_compiler(None)
        found.append(frame_compiler and torch_private.backend_of(frame_compiler))
        torch_private.set_frame_compiler(frame_compiler)

    def caller():
        look()

    caller()
    torch.compile(caller, options={"size_asserts": False})()
    torch.compile(caller, backend="eager")()
    assert found[0] is None
    options = [torch_private.inductor_options_of(backend) for backend in found[1:]]
    assert options == [{"size_asserts": False}, None]


def test_the_compiler_stays_out_of_a_callback_and_of_all_that_it_calls():
    graphs = []

    def helper(tensor):
        return tensor.sin()

    def compiled_graphs(callback):
        torch.compiler.reset()
        graphs.clear()
        caller = torch.compiler.disable(lambda: callback(torch.ones(1)), recursive=False)
        torch.compile(lambda: caller(), backend=lambda graph, _: graphs.append(graph) or graph)()
        return len(graphs)

    assert compiled_graphs(lambda tensor: helper(tensor.cos())) == 1
    assert compiled_graphs(torch_private.never_compiled(lambda tensor: helper(tensor))) == 0


def test_what_the_compiler_has_wrapped_can_be_unwrapped():
    module = nn.Linear(1, 1)
    assert torch_private.uncompiled(torch.compile(module)) is module
    assert torch_private.uncompiled(module) is module

    class Decorated(nn.Module):
        @torch.compile
        def forward(self):
            return self

    module = Decorated()
    function, backend = torch_private.parts_of_compiled(module.forward)
    assert function() is module
    assert torch_private.inductor_options_of(backend) == {}
    assert torch_private.parts_of_compiled(function) is None


def test_inductor_generates_pointwise_ops_and_only_calls_attention():
    aten = torch.ops.aten
    assert torch_private.inductor_generates(aten.sin.default)
    assert not torch_private.inductor_generates(aten._scaled_dot_product_flash_attention.default)
    assert torch_private.is_higher_order(torch.ops.higher_order.cond)
    assert not torch_private.is_higher_order(aten.sin.default)


def test_each_compiled_function_is_one_compilation_across_its_graph_breaks():
    seen = []
    note = torch.compiler.disable(lambda: seen.append(torch_private.running_compilation()))

    def function(tensor):
        note()
        tensor = tensor.sin()
        note()
        return tensor

    for _ in range(2):
        torch.compile(function, backend="eager")(torch.ones(2))
    assert None not in seen
    assert seen[0] is seen[1] is not seen[2] is seen[3]
    assert torch_private.running_compilation() is None


def test_the_kernel_that_announces_assignments_to_data_gives_torchs_own_answer():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(2)))
    # A dispatch mode sends plain tensors through megasel's kernel too.
    with FlopCounterMode(display=False):
        model[0].weight.data = model[1].weight.data
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            model[0].weight.data = torch.ones(2, 2, device="meta")
    assert model[0].weight.is_set_to(model[1].weight)
