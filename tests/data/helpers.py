"""Small corpora for the data tests."""

import json
import random

import numpy as np

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.data.corpus import open_corpus
from megasel.data.indexed import IndexedDataset, IndexedWriter

VOCAB_SIZE = 1000
WORDS = "the a of pipeline tensor rank keeps drops naïve café 数据 layer memory and is".split()  # noqa: SIM905


def sentences(count, seed=0):
    pick = random.Random(seed)
    return [" ".join(pick.choices(WORDS, k=pick.randint(3, 20))) + "." for _ in range(count)]


def write_book(path, paragraphs=300, seed=0):
    path.write_text("".join(f"{text}\n\n" for text in sentences(paragraphs, seed)), "utf-8")
    return path


def write_jsonl(path, records):
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), "utf-8")
    return path


def write_documents(prefix, documents, dtype=np.uint16):
    """Each document is a list of sequences, each a list of tokens."""
    with IndexedWriter(prefix, dtype) as writer:
        for document in documents:
            tokens = [token for sequence in document for token in sequence]
            writer.add(tokens, [len(sequence) for sequence in document], [len(document)])
        writer.commit()
    return str(prefix)


def random_documents(count, seed=0, vocab_size=VOCAB_SIZE):
    """Among them are empty documents, empty sequences and documents of several sequences."""
    pick = np.random.default_rng(seed)
    return [
        [
            pick.integers(vocab_size, size=pick.integers(40)).tolist()
            for _ in range(pick.integers(4))
        ]
        for _ in range(count)
    ]


def read_documents(prefix):
    dataset = IndexedDataset(prefix)
    edges = dataset.document_boundaries.tolist()
    return [
        [dataset[sequence].tolist() for sequence in range(edges[k], edges[k + 1])]
        for k in range(len(edges) - 1)
    ]


def corpus_of(folder, *paths, log=lambda _: None, tokenizer=None, **flags):
    data = DataConfig(tuple(map(str, paths)), data_cache_path=str(folder / "cache"), **flags)
    return open_corpus(data, tokenizer or TokenizerConfig(vocab_size=VOCAB_SIZE), log)


def splits_of(corpus, train=20, valid=0, test=0, seq_length=16, seed=1234, **resumed):
    return corpus.splits(
        seq_length=seq_length,
        seed=seed,
        train_samples=train,
        valid_samples=valid,
        test_samples=test,
        **resumed,
    )


def rows(samples):
    return [samples[index].tolist() for index in range(len(samples))]
