"""The seconds of single kernels and collectives."""

import pytest

from megasel.costs.hardware import KNOWN
from megasel.costs.machine import CONTEXT, DATA, TENSOR, Machine, Rates
from megasel.recompute.graph import NO_PRODUCER, Graph, Value
from megasel.recompute.work import Collective, Launch, Wait, Work


def test_attention_has_its_published_rates_and_is_slower_on_short_sequences():
    def tflops(name, length):
        """A forward pass of causal attention in 16 bits, counted as its paper does."""
        outputs = 16384 * 2048
        launch = Launch("attention", 4 * outputs * length, moved=8 * outputs, outputs=outputs)
        return launch.flops / 2 / Machine.of(KNOWN[name], True, 8).seconds(launch) / 1e12

    # FlashAttention-2 (arXiv 2307.08691) has 50% of an A100's peak or more, and 335 on an H100.
    assert tflops("A100", 16384) == pytest.approx(156, rel=0.1)
    assert tflops("H100", 16384) == pytest.approx(335, rel=0.1)
    assert tflops("H100", 512) < 0.6 * tflops("H100", 16384)


def test_a_matmul_with_short_sums_is_slower_and_more_so_on_an_h100():
    def rate(name, depth):
        outputs = 16384**2
        launch = Launch("matmul", 2 * outputs * depth, moved=2 * outputs, outputs=outputs)
        return launch.flops / Machine.of(KNOWN[name], True, 8).seconds(launch)

    a100, h100 = (rate(name, 1024) / rate(name, 16384) for name in ("A100", "H100"))
    assert 0.75 < h100 < a100 < 0.95


# 100 bytes a second inside a node of 8, and 1 from each rank to other nodes.
NODES = Machine(
    flops=1, link_bandwidth=100, peer_bandwidth=100, network_bandwidth=1, ranks_per_node=8
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("sizes", "group", "laps", "seconds"),
    [
        ({"tp": 8, "dp": 4}, TENSOR, 1, 7.2),
        ({"tp": 2, "dp": 4, "pp": 4}, DATA, 1, 7.2),
        # A ring uses the ports of all its ranks in a node.
        ({"tp": 16}, TENSOR, 1, 90),
        ({"tp": 2, "dp": 8}, DATA, 2, 180),
        ({"tp": 8, "dp": 4}, DATA, 1, 720),
        # 8 of the 15 others are in the other node.
        ({"cp": 16}, CONTEXT, 0, 384),
    ],
)
def test_a_collective_goes_at_its_slowest_links_rate(sizes, group, laps, seconds):
    collective = Collective(group, 720, laps)
    assert Rates(NODES, **sizes).collective_seconds(collective) == pytest.approx(seconds)


def graph_with(events):
    """Return a part without ops, whose backward pass consists of these events."""
    return Graph(Value(NO_PRODUCER, 0), (), frozenset(), (), backward_work=Work(events))


@pytest.mark.quick
def test_only_what_no_kernel_hides_is_waited_for():
    def waited(*events):
        return Rates(NODES, tp=2).waits(graph_with(events))[TENSOR]

    sending, matmul = Collective(TENSOR, 500, 1), Launch("matmul", 3, 0)
    assert waited(sending, Wait(1), matmul) == 5
    assert waited(sending, matmul, Wait(2)) == 2
    assert waited(sending, matmul, matmul, Wait(3)) == 0
    assert waited(sending, sending, matmul, Wait(3), Wait(3)) == 7


def test_what_a_tensor_group_waits_does_not_grow_with_the_arithmetic():
    rates = Rates(Machine.of(KNOWN["A100"], True, 8), tp=8)

    def waited(flops):
        events = Collective(TENSOR, 1 << 25, 1), Launch("matmul", flops, 0), Wait(2)
        return rates.waits(graph_with(events))[TENSOR]

    assert 0 < waited(10**12) == pytest.approx(waited(10**14))
    assert waited(10**12) < waited(0)


def test_a_ring_takes_a_hop_for_each_rank_and_lap():
    machine = Machine(link_hop_seconds=1, network_hop_seconds=100, contention=0.5, ranks_per_node=8)
    rates = Rates(machine, dp=8, tp=4)
    assert rates.collective_seconds(Collective(TENSOR, 1, laps=1)) == 3
    # Its eight ranks are in pairs on four nodes.
    assert rates.collective_seconds(Collective(DATA, 1, laps=2)) == 2 * 304
    assert rates.contention_seconds(Collective(DATA, 1, laps=2)) == 304
    assert Rates(machine, cp=8).collective_seconds(Collective(CONTEXT, 1, laps=0)) == 0
