"""megatron-core is the other side: it reads our files, writes ours, and orders samples."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.config.data import TokenizerConfig, parse_shares
from megasel.data.indexed import token_dtype
from megasel.data.sampling import blending, builder, order
from megasel.data.tokenizers import load_tokenizer
from tests.data.helpers import (
    VOCAB_SIZE,
    corpus_of,
    random_documents,
    read_documents,
    rows,
    splits_of,
    write_documents,
)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It misses Transformer Engine and apex.
    pytest.importorskip("megatron.core")
    from megatron.core.datasets import blended_megatron_dataset_config as their_config
    from megatron.core.datasets import helpers as their_helpers
    from megatron.core.datasets import indexed_dataset as their_indexed
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

DTYPES = [np.uint8, np.int8, np.int16, np.int32, np.int64, np.float64, np.float32, np.uint16]


def megatron_writes(prefix, documents, dtype):
    builder = their_indexed.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        tokens = [token for sequence in document for token in sequence]
        builder.add_document(tokens, [len(sequence) for sequence in document])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def megatron_samples(counts, seq_length=16, seed=1234, **data):
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        tokenizer=NullTokenizer(VOCAB_SIZE),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **data,
    )
    datasets = BlendedMegatronDatasetBuilder(GPTDataset, counts, lambda: True, config).build()
    return [
        [[*s["tokens"].tolist(), s["labels"][-1].item()] for s in map(d.__getitem__, range(len(d)))]
        for split in datasets
        for d in (split if isinstance(split, list) else [split])
        if d is not None
    ]


def our_samples(corpus, counts, **options):
    made = splits_of(corpus, *counts, **options)
    return [rows(split) for split in (made.train, made.valid, made.test) if split is not None]


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return [
        megatron_writes(folder / f"part{seed}", random_documents(count, seed), np.uint16)
        for seed, count in enumerate([150, 90, 60])
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_files_are_equal_byte_for_byte_and_each_side_reads_the_others(tmp_path, dtype):
    documents = [[], *random_documents(30, vocab_size=128), []]
    ours = write_documents(tmp_path / "ours", documents, dtype)
    theirs = megatron_writes(tmp_path / "theirs", documents, dtype)
    for suffix in (".bin", ".idx"):
        assert Path(ours + suffix).read_bytes() == Path(theirs + suffix).read_bytes()
    assert read_documents(theirs) == documents
    dataset = their_indexed.IndexedDataset(ours)
    sequences = [sequence for document in documents for sequence in document]
    assert [dataset[k].tolist() for k in range(len(dataset))] == sequences
    sample = splits_of(corpus_of(tmp_path, theirs)).train[0]
    assert (sample.dtype, sample.shape) == (np.int64, (17,))


@pytest.mark.parametrize("vocab_size", [2, 65499, 65500, 200000])
def test_token_type_is_megatrons(vocab_size):
    assert token_dtype(vocab_size) == their_indexed.DType.optimal_dtype(vocab_size)


def test_null_tokenizer_is_megatrons():
    ours = load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=100))
    theirs = NullTokenizer(100)
    assert (ours.vocab_size, ours.eod) == (theirs.vocab_size, theirs.eod)
    assert ours.encode("3 99 0") == theirs.text_to_ids("3 99 0")


@pytest.mark.parametrize(
    ("split", "counts", "seq_length", "seed"),
    [
        ("80,15,5", [10, 5, 2], 16, 1234),
        ("80,15,5", [500, 110, 40], 16, 0),
        ("90/10", [1000, 100, 0], 7, 2**32 - 1),
        ("1,1,1", [30, 1, 70], 100, 7),
        ("100", [1, 0, 0], 2, 7),
    ],
)
def test_samples_come_in_megatrons_order(tmp_path, prefixes, split, counts, seq_length, seed):
    options = {"seq_length": seq_length, "seed": seed}
    theirs = megatron_samples(counts, blend=([prefixes[0]], None), split=split, **options)
    assert our_samples(corpus_of(tmp_path, prefixes[0], split=split), counts, **options) == theirs


def test_order_is_megatrons_at_every_count_across_three_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "CHUNK_ENTRIES", 5)
    prefix = write_documents(tmp_path / "tiny", random_documents(8))
    corpus = corpus_of(tmp_path, prefix, split="1")
    per_epoch = len(splits_of(corpus, train=1).train)
    for count in range(1, 3 * per_epoch + 3):
        theirs = megatron_samples([count, 0, 0], blend=([prefix], None), split="1")
        assert our_samples(corpus, [count]) == theirs


def test_control_the_order_differs_without_the_rule_for_the_last_epoch(
    tmp_path, prefixes, monkeypatch
):
    theirs = megatron_samples([450, 0, 0], blend=([prefixes[0]], None), split="1")
    assert our_samples(corpus_of(tmp_path / "a", prefixes[0], split="1"), [450]) == theirs
    monkeypatch.setattr(order, "MIN_SHARE_OF_LAST_EPOCH", 0)
    assert our_samples(corpus_of(tmp_path / "b", prefixes[0], split="1"), [450]) != theirs


@pytest.mark.parametrize(
    "weights", [["0.5", "0.3", "0.2"], ["1", "1", "1"], ["3", "17"], ["1.0"], [None] * 3]
)
def test_blends_come_in_megatrons_order(tmp_path, prefixes, weights):
    pairs = zip(weights, prefixes, strict=False)
    words = [word for pair in pairs for word in pair if word is not None]
    counts = [701, 83, 31] if weights[0] else [301, 40, 11]
    theirs = megatron_samples(counts, blend=get_blend_from_list(words), split="80,15,5")
    assert our_samples(corpus_of(tmp_path, *words, split="80,15,5"), counts) == theirs


def test_control_a_blend_near_an_epochs_end_differs_without_the_surplus(
    tmp_path, prefixes, monkeypatch
):
    count = len(splits_of(corpus_of(tmp_path, prefixes[0], split="1"), train=1).train)
    theirs = megatron_samples([count, 0, 0], blend=([prefixes[0]], [1.0]), split="1")
    corpus = corpus_of(tmp_path, "1", prefixes[0], split="1")
    assert our_samples(corpus, [count]) == theirs
    monkeypatch.setattr(builder, "_with_surplus", lambda samples: samples)
    assert our_samples(corpus, [count]) != theirs


def test_separate_paths_come_in_megatrons_order(tmp_path, prefixes):
    a, b, c = prefixes
    d, e = (megatron_writes(tmp_path / f"{k}", random_documents(70, k), np.uint16) for k in (3, 4))
    train, valid, test = ("2", a, "1", b), ("0.5", c), (d, e)
    blends = [get_blend_from_list(list(words)) for words in (train, valid, test)]
    corpus = corpus_of(tmp_path, train_data_path=train, valid_data_path=valid, test_data_path=test)
    counts = [400, 150, 50]
    assert our_samples(corpus, counts) == megatron_samples(counts, blend_per_split=blends)


def test_validation_sets_come_in_megatrons_order(tmp_path, prefixes):
    flags = {"valid_data_path": tuple(prefixes), "multiple_validation_sets": True}
    train = megatron_writes(tmp_path / "train", random_documents(70, 3), np.uint16)
    made = splits_of(corpus_of(tmp_path, train_data_path=(train,), **flags), valid=200)
    blends = [([train], None), (prefixes, None), None]
    _, *theirs = megatron_samples(
        [20, 200, 0], blend_per_split=blends, multiple_validation_sets=True
    )
    assert list(made.valid_sets) == ["part0", "part1", "part2"]
    assert list(map(rows, made.valid_sets.values())) == theirs


def test_a_blend_without_weights_repeats_megatrons_where_that_ends(tmp_path, prefixes):
    (theirs,) = megatron_samples([1000, 0, 0], blend=(prefixes, None), split="1")
    made = splits_of(corpus_of(tmp_path, *prefixes, split="1"), train=1000)
    assert rows(made.train) == (theirs * 2)[:1000]
    assert f"repeats in the same order after {len(theirs)} samples" in made.notices[0]


def assert_same_blend(weights, size):
    weights = order.normalized(weights)
    datasets, draws = np.zeros(size, np.int16), np.zeros(size, np.int64)
    their_helpers.build_blending_indices(datasets, draws, weights, len(weights), size, False)
    ours = blending.build_blend(weights, size)
    np.testing.assert_array_equal(ours[0], datasets)
    np.testing.assert_array_equal(ours[1], draws)


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9) | st.floats(1e-5, 1), min_size=1, max_size=12),
    st.integers(1, 6000),
)
def test_lanes_give_the_sequential_blend(weights, size):
    assert_same_blend(weights, size)


def test_lanes_give_the_sequential_blend_across_blocks():
    assert_same_blend(np.random.default_rng(0).lognormal(0, 2, 100), 200_000)


@settings(max_examples=200)
@given(st.lists(st.integers(0, 999), min_size=1, max_size=3).filter(any), st.integers(0, 10**9))
def test_split_cuts_where_megatron_does(shares, sequences):
    text = ",".join(map(str, shares))
    vector = their_config.parse_and_normalize_split(text)
    theirs = [
        range(*(round(edge * float(sequences)) for edge in edges)) if edges else range(0)
        for edges in their_config.convert_split_vector_to_split_matrix(vector)
    ]
    assert order.split_ranges(parse_shares(text), sequences) == theirs


def test_megatron_reads_a_plain_text_file_as_one_document(tmp_path):
    (tmp_path / "ids.txt").write_text("".join(f"{number}\n\n" for number in range(200)))
    null = TokenizerConfig("NullTokenizer", vocab_size=VOCAB_SIZE)
    (ours,) = corpus_of(tmp_path, tmp_path / "ids.txt", tokenizer=null).datasets.values()
    assert ours.keeps_documents_whole
    theirs = their_indexed.IndexedDataset(str(ours.idx_path.with_suffix("")))
    assert theirs.document_indices.tolist() == [0, len(theirs)]
    assert np.concatenate(theirs[:]).tolist() == [*range(200), VOCAB_SIZE]
