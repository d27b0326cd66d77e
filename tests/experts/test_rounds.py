"""The rounds carry every row exactly once, within their buffers, however the router chooses."""

import numpy as np
import pytest

from megasel.model.experts.rounds import MIN_ROUND_ROWS, Rounds, RoundSizes

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("seed", range(60))
def test_any_counts_fit_the_buffers(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setitem(MIN_ROUND_ROWS, "cpu", 8)
    ranks = random.choice([1, 2, 3, 8])
    experts = ranks * random.choice([1, 2, 5])
    slots = int(random.choice([1, 7, 64, 333]))
    # The senders share their favourites in some cases, and each has its own in the others.
    skew = np.full(experts, random.choice([0.02, 1, 100]))
    popularity = random.dirichlet(skew, random.choice([1, ranks]))
    counts = random.multinomial(slots, popularity, size=ranks)
    sizes = RoundSizes.of(slots, ranks, "cpu")

    by_rank = [Rounds.of(counts, rank, sizes) for rank in range(ranks)]
    assert {len(rounds.quota) for rounds in by_rank} == {sizes.quota_rounds}
    in_order = [rounds.quota + rounds.overflow for rounds in by_rank]
    for same_round in zip(*in_order, strict=True):
        sent = np.stack([each.sent for each in same_round])
        for rank, each in enumerate(same_round):
            assert np.array_equal(each.received, sent[:, rank])
            assert each.sent.sum() <= each.capacity.sent
            assert each.received.sum() <= each.capacity.received
            expert_of_arrival = np.repeat(
                np.tile(np.arange(experts // ranks), ranks), each.received.ravel()
            )
            order = each.order_by_expert()
            assert sorted(order) == list(range(each.capacity.received))
            assert (np.diff(expert_of_arrival[order[: len(expert_of_arrival)]]) >= 0).all()
    for rank, rounds in enumerate(in_order):
        positions = np.concatenate([each.sent_positions() for each in rounds])
        assert sorted(positions) == list(range(slots))
        expert_of_position = np.repeat(np.arange(experts), counts[rank])
        sent_to = [np.repeat(np.arange(experts), each.sent.ravel()) for each in rounds]
        assert np.array_equal(expert_of_position[positions], np.concatenate(sent_to))


@pytest.mark.parametrize("experts", [8, 128])
def test_an_even_router_needs_no_overflow(experts):
    slots = 1 << 15
    counts = np.full((8, experts), slots // experts)
    rounds = Rounds.of(counts, 3, RoundSizes.of(slots, 8, "cuda"))
    assert len(rounds.quota) == 4
    assert not rounds.overflow
