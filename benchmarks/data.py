"""Time the sample index, and measure the speed and memory of `megasel preprocess`.

python -m benchmarks.data               # a few minutes on two cores; 1 GB of disk
python -m benchmarks.data --scale 0.02  # only checks that it runs
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.data.corpus import open_corpus
from megasel.data.default_corpus import default_documents
from megasel.data.indexed import HEADER, MAGIC, VERSION, pair_paths

DOCUMENTS = 10_000_000
SMALL_BYTES, LARGE_BYTES = 20_000_000, 200_000_000
WORKERS = 2
SEQ_LENGTH = 2048
UINT16_CODE = 8
BATCH_SIZES = (128, 1024, 8192)
# A child's peak counts that of the process that started it, so a small one starts each run.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

Row = tuple[str, str]
Encode = Callable[[list[str]], object]


def write_sparse_dataset(prefix: Path, documents: int) -> int:
    """A real index of documents of about 500 tokens, over a .bin that is one hole."""
    lengths = np.random.default_rng(0).integers(1, 1000, documents)
    tokens = int(lengths.sum())
    bin_path, idx_path = pair_paths(prefix)
    with idx_path.open("wb") as index:
        index.write(HEADER.pack(MAGIC, VERSION, UINT16_CODE, documents, documents + 1))
        lengths.astype("<i4").tofile(index)
        (2 * (lengths.cumsum() - lengths)).astype("<i8").tofile(index)
        np.arange(documents + 1, dtype="<i8").tofile(index)
    with bin_path.open("wb") as file:
        file.truncate(2 * tokens)
    return tokens


def time_first_sample(data: DataConfig, samples: int) -> float:
    started = time.perf_counter()
    corpus = open_corpus(data, TokenizerConfig(vocab_size=50_000), print)
    splits = corpus.splits(
        seq_length=SEQ_LENGTH, seed=1234, train_samples=samples, valid_samples=0, test_samples=0
    )
    assert splits.train is not None
    splits.train[0]
    return time.perf_counter() - started


def index_rows(folder: Path, documents: int) -> Iterator[Row]:
    prefix = folder / "sparse"
    samples = (write_sparse_dataset(prefix, documents) - 1) // SEQ_LENGTH
    data = DataConfig((str(prefix),), split="1", data_cache_path=str(folder / "cache"))
    what = f"Index {documents:,} documents ({samples:,} samples)"
    yield what, f"{time_first_sample(data, samples):.1f} s"
    yield "The same, from the cache", f"{time_first_sample(data, samples):.2f} s"


def write_text(path: Path, size: int, pool: list[str]) -> list[str]:
    """JSON Lines of about `size` bytes; each document is a few of Python's own passages."""
    pick = random.Random(0)
    texts = []
    with path.open("w") as file:
        while size > 0:
            texts.append("".join(pick.choices(pool, k=pick.randint(1, 6))))
            size -= file.write(json.dumps({"text": texts[-1]}) + "\n")
    return texts


def run_preprocess(source: Path, *flags: str) -> tuple[float, float]:
    """Seconds for the whole command, and the peak MiB of the largest of its processes."""
    command = [sys.executable, "-m", "megasel", "preprocess", "--input", str(source), *flags]
    command += ["--output-prefix", str(source.with_suffix("")), "--append-eod"]
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *command], text=True)
    seconds, peak = map(float, output.split())
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def bare_encoder(model: Path) -> Encode:
    """The library's own batch call on as many threads as there are workers."""
    if model.suffix == ".json":
        os.environ["RAYON_NUM_THREADS"] = str(WORKERS)
        from tokenizers import Tokenizer

        return partial(Tokenizer.from_file(str(model)).encode_batch_fast, add_special_tokens=False)
    from sentencepiece import SentencePieceProcessor

    return partial(SentencePieceProcessor(model_file=str(model)).encode, num_threads=WORKERS)


def time_bare(encode: Encode, texts: list[str], batch_size: int) -> float:
    started = time.perf_counter()
    for start in range(0, len(texts), batch_size):
        encode(texts[start : start + batch_size])
    return time.perf_counter() - started


def preprocess_rows(folder: Path, scale: float, model: Path | None) -> Iterator[Row]:
    pool = default_documents()
    small, large = folder / "small.jsonl", folder / "large.jsonl"
    small_texts = write_text(small, int(SMALL_BYTES * scale), pool)
    large_texts = write_text(large, int(LARGE_BYTES * scale), pool)
    if model is None:
        write_text(folder / "sample.jsonl", 2_000_000, pool)
        run_preprocess(folder / "sample.jsonl")
        model = folder / "sample.model"
    flags = ["--tokenizer-model", str(model), "--workers", str(WORKERS)]
    _, small_peak = run_preprocess(small, *flags)
    seconds, large_peak = run_preprocess(large, *flags)
    encode = bare_encoder(model)
    batch_size = min(BATCH_SIZES, key=partial(time_bare, encode, small_texts))
    bare_seconds = time_bare(encode, large_texts, batch_size)

    small_mb, large_mb = small.stat().st_size / 1e6, large.stat().st_size / 1e6
    yield f"Peak memory of a process, {small_mb:.3g} MB of input", f"{small_peak:.0f} MiB"
    yield f"Peak memory of a process, {large_mb:.3g} MB of input", f"{large_peak:.0f} MiB"
    bare = f"Bare tokenizer, {WORKERS} threads, text in memory, batches of {batch_size}"
    yield bare, f"{large_mb / bare_seconds:.2f} MB/s"
    speed = f"{large_mb / seconds:.2f} MB/s ({bare_seconds / seconds:.0%})"
    yield f"`megasel preprocess --workers {WORKERS}`, whole command", speed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument(
        "--tokenizer-model",
        type=Path,
        help="a SentencePiece model or a tokenizer.json (default: train a SentencePiece model)",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        rows = [
            *index_rows(Path(name), int(DOCUMENTS * options.scale)),
            *preprocess_rows(Path(name), options.scale, options.tokenizer_model),
        ]
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    for row in [("What", "Measured"), ("---",) * 2, *rows]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
