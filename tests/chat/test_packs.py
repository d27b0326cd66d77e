"""Packs hold whole conversations, each once in an epoch, and leave little room."""

import numpy as np
import pytest

from megasel.data.chat.packs import ChatSamples, best_fit_decreasing, build_packs
from megasel.data.indexed import CHAT_DTYPE, IndexedDataset, IndexedWriter
from megasel.data.sampling.order import shuffle_each_epoch

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("median", "capacity"), [(300, 2048), (600, 4096), (150, 1024)])
def test_a_usual_mix_of_lengths_fills_the_samples(median, capacity):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.9, 2000).astype(int) + 10
    lengths = lengths[lengths <= capacity]
    filled = np.bincount(best_fit_decreasing(lengths, capacity), lengths)
    assert filled.max() <= capacity
    assert filled.mean() > 0.99 * capacity


def dataset_of(prefix, sequences, document_ends):
    with IndexedWriter(prefix, CHAT_DTYPE) as writer:
        writer.add(np.concatenate(sequences), list(map(len, sequences)), document_ends)
        writer.commit(template_digest=bytes(8))
    return IndexedDataset(prefix)


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_has_each_conversation_once_and_whole(tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 33, random.integers(1, 60))
    # Each sequence repeats its own number, and only its last token has a label.
    sequences = [np.append([n + 1] * (size - 1), ~(n + 1)) for n, size in enumerate(lengths)]
    dataset = dataset_of(tmp_path / "chat", sequences, np.arange(len(lengths)) + 1)
    packs = build_packs(dataset, np.arange(len(lengths)), 32, "refuse")
    shuffle = shuffle_each_epoch(packs.size, 3, str(seed))
    assert shuffle[: packs.size].tolist() == shuffle_each_epoch(packs.size, 1, str(seed)).tolist()
    samples = ChatSamples(len(shuffle), dataset, packs, shuffle, 32, vocab_size=100)

    for epoch in np.arange(len(samples)).reshape(3, -1):
        tokens = np.concatenate([samples[index] for index in epoch])
        assert np.bincount(tokens)[1:].tolist() == lengths.tolist()
        for index in epoch:
            assert samples.sample(index).loss_mask.tolist() == samples.document_ends(index).tolist()


def test_skipping_leaves_out_all_sequences_of_a_long_conversation(tmp_path):
    sequences = [np.array([1, ~1]), np.array([1, ~1, 1, 1, ~1]), np.array([2, ~2])]
    dataset = dataset_of(tmp_path / "chat", sequences, [2, 3])
    assert build_packs(dataset, np.arange(3), 4, "skip").sequences.tolist() == [2]
    assert sorted(build_packs(dataset, np.arange(3), 4, "truncate").sequences) == [0, 1, 2]
