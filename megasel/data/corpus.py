"""The trainer's way in: from the data flags to a tokenizer and three splits of samples."""

import resource
from dataclasses import dataclass, replace
from pathlib import Path

from megasel.config.data import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_TRAINED_VOCAB_SIZE,
    SPLIT_NAMES,
    DataConfig,
    TextDocuments,
    TokenizerConfig,
    parse_shares,
)
from megasel.data.cache import Cache, Log, default_cache_folder
from megasel.data.default_corpus import default_source
from megasel.data.indexed import IndexedDataset
from megasel.data.order import split_ranges
from megasel.data.samples import BlendedSamples, MockSamples, Samples
from megasel.data.sources import (
    Blend,
    Source,
    TextSource,
    TokenizedSource,
    find_blends,
    join_texts,
    open_dataset,
    pipes_in,
    sources_in,
    trained_tokenizer,
)
from megasel.data.splits import Part, SampleBuilder, Splits
from megasel.data.streams import rereadable
from megasel.data.textfiles import first_few
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.data.tokenizers.null import NullTokenizer
from megasel.errors import UserError, raise_problems

# Each mapping holds a descriptor: two for a dataset, and three for each split's order.
FILES_PER_DATASET = 11
SPARE_FILES = 512


@dataclass(frozen=True)
class Corpus:
    data: DataConfig
    tokenizer: Tokenizer
    vocab_size: int
    # Mock data has none of these.
    cache: Cache | None
    blends: dict[str, Blend]
    datasets: dict[Source, IndexedDataset]

    @property
    def description(self) -> str:
        if self.data.mock_data:
            return f"mock data, vocabulary of {self.vocab_size:,}"
        tokens = sum(len(dataset.tokens) for dataset in self.datasets.values())
        sequences = sum(map(len, self.datasets.values()))
        return (
            f"{first_few([source.name for source in self.datasets])}: {tokens:,} tokens in "
            f"{sequences:,} sequences, {self.tokenizer.name} tokenizer, vocabulary of "
            f"{self.vocab_size:,}"
        )

    def splits(
        self,
        *,
        seq_length: int,
        seed: int,
        train_samples: int,
        valid_samples: int,
        test_samples: int,
    ) -> Splits:
        """Each split has at least the samples asked for, or is None where it is not used."""
        notices: list[str] = []
        train, valid, test = (
            self._split(split, count, seq_length, seed, notices) if count else None
            for split, count in enumerate((train_samples, valid_samples, test_samples))
        )
        if self.cache:
            self.cache.evict(self.data.data_cache_size or DEFAULT_CACHE_BYTES)
        return Splits(train, valid, test, notices)

    def _split(
        self, split: int, count: int, seq_length: int, seed: int, notices: list[str]
    ) -> Samples | None:
        name, shares = SPLIT_NAMES[split], parse_shares(self.data.split)
        is_divided = "--train-data-path" not in self.blends
        if is_divided and not shares[split]:
            return None
        if self.cache is None:
            return MockSamples(count, seq_length, self.vocab_size, seed, split)
        blend = self.blends.get("--data-path" if is_divided else f"--{name}-data-path")
        if blend is None:
            return None

        def part_of(source: Source) -> Part:
            dataset = self.datasets[source]
            whole = range(len(dataset))
            sequences = split_ranges(shares, len(dataset))[split] if is_divided else whole
            return Part(source.name, dataset, sequences, dataset.count_tokens(sequences))

        def shortfall(part: Part) -> str:
            return (
                f"the {name} split of {part.name} has {part.tokens:,} tokens, but one sample takes "
                f"{seq_length + 1:,}"
            )

        groups = [list(map(part_of, group)) for group in blend.groups]
        too_small = [part for group in groups for part in group if part.tokens <= seq_length]
        if too_small and name == "test" and is_divided:
            notices.append(f"no test at the end: {shortfall(too_small[0])}")
            return None
        remedy = "give more data or lower --seq-length"
        remedy += f", or give it more of --split {self.data.split}" if is_divided else ""
        remedy += ", or turn evaluation off with --eval-iters 0" if name != "train" else ""
        # A folder's last shard is often tiny, so one that is large enough will do.
        largest = (max(group, key=lambda part: part.tokens) for group in groups)
        raise_problems(f"{shortfall(p)}; {remedy}" for p in largest if p.tokens <= seq_length)
        if too_small:
            names = first_few([part.name for part in too_small])
            notices.append(f"the {name} split leaves out {names}: too few tokens for a sample")
        groups = [[part for part in group if part.tokens > seq_length] for group in groups]

        builder = SampleBuilder(self.cache, self.vocab_size, seq_length, seed)
        try:
            samples = builder.build(groups, blend.weights, count)
        except MemoryError:
            raise UserError(
                f"the order of {count:,} {name} samples does not fit in memory; check "
                "--train-iters, --eval-iters and --global-batch-size"
            ) from None
        if isinstance(samples, BlendedSamples) and len(samples.datasets) < count:
            notices.append(
                f"the {name} blend has no weights, so it repeats in the same order after "
                f"{len(samples.datasets):,} samples; with weights each epoch is shuffled anew"
            )
        return samples


def open_corpus(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    log: Log,
    text_documents: TextDocuments = "file",
    loaded: Tokenizer | None = None,
) -> Corpus:
    """Open the data, building what the cache lacks. Any number of ranks may do so at once.

    `text_documents` applies where the flags give none. `loaded` stands in for their tokenizer.
    """
    loaded = loaded or load_tokenizer(tokenizer)
    vocab_size = _vocab_size(tokenizer, loaded)
    if data.mock_data:
        return Corpus(data, loaded or NullTokenizer(vocab_size), vocab_size, None, {}, {})

    cache = Cache(Path(data.data_cache_path or default_cache_folder()), log)
    blends = find_blends(replace(data, text_documents=data.text_documents or text_documents), log)
    reads_own_text = any(isinstance(source, TextSource) for source in sources_in(blends))
    has_text_flag = data.skip_bad_lines or data.text_documents or data.json_key != "text"
    if has_text_flag and not reads_own_text:
        log("ignoring --json-key, --text-documents and --skip-bad-lines: no path names raw text")
    blends = blends or {"--data-path": Blend(((default_source(cache),),))}
    sources = sources_in(blends)
    _allow_open_files(len(sources))
    # The cache knows text by its content, which a pipe tells only at its end.
    with rereadable(pipes_in(sources), cache.folder):
        loaded = loaded or _implied_tokenizer(tokenizer, blends, sources, cache)
        datasets = {source: open_dataset(source, loaded, cache) for source in sources}
    for dataset in datasets.values():
        dataset.spot_check_tokens(vocab_size)
    return Corpus(data, loaded, vocab_size, cache, blends, datasets)


def vocab_size_of(data: DataConfig, tokenizer: TokenizerConfig) -> int:
    """The `vocab_size` that `open_corpus` would give. It reads the tokenizer, but no data."""
    loaded = load_tokenizer(tokenizer)
    if loaded is None and tokenizer.vocab_size is None:
        # The default size is right for raw text only, so see what the paths name.
        _refuse_tokenized(sources_in(find_blends(data, log=lambda _: None)))
    return _vocab_size(tokenizer, loaded)


def _vocab_size(config: TokenizerConfig, loaded: Tokenizer | None) -> int:
    if loaded is None:
        return config.vocab_size or DEFAULT_TRAINED_VOCAB_SIZE
    return max(loaded.least_vocab_size, config.vocab_size or loaded.vocab_size)


def _implied_tokenizer(
    config: TokenizerConfig, blends: dict[str, Blend], sources: list[Source], cache: Cache
) -> Tokenizer:
    """The tokenizer where the flags name none: bare ids for tokens, a trained one for text."""
    all_tokenized = all(isinstance(source, TokenizedSource) for source in sources)
    if all_tokenized and config.vocab_size and config.kind is None:
        return NullTokenizer(config.vocab_size)
    _refuse_tokenized(sources)
    training = blends.get("--data-path") or blends["--train-data-path"]
    text = join_texts([source for source in training.sources if isinstance(source, TextSource)])
    return trained_tokenizer(text, _vocab_size(config, None), cache)


def _refuse_tokenized(sources: list[Source]) -> None:
    tokenized = [source for source in sources if isinstance(source, TokenizedSource)]
    if tokenized:
        has_text = len(tokenized) < len(sources)
        raise UserError(
            f"{tokenized[0].name} is already tokenized; name the tokenizer that wrote it with "
            "--tokenizer-model, or with --vocab-file and --merge-file"
            + ("" if has_text else ", or give only its --vocab-size")
        )


def _allow_open_files(datasets: int) -> None:
    """Raise the soft limit, whose usual 1,024 is too low for a blend of a hundred datasets."""
    needed = SPARE_FILES + FILES_PER_DATASET * datasets
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed - SPARE_FILES <= soft // 2:
        return
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"{datasets:,} datasets need about {needed:,} open files, but the limit is {hard:,}; "
            "have it raised (ulimit -Hn), or merge some datasets"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))
