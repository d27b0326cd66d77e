"""The trainer's way in: from the data flags to a tokenizer and three splits of samples.

`open_corpus` gives a `Corpus`, whose `splits` method gives the samples.
"""

import resource
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megasel.config.data import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_TRAINED_VOCAB_SIZE,
    DataConfig,
    TextDocuments,
    TokenizerConfig,
)
from megasel.data.cache import Cache, default_cache_folder, make_private_folder
from megasel.data.chat.preprocess import check_kind_of_data
from megasel.data.chat.template import ChatTemplate, with_chat_template
from megasel.data.default_corpus import default_source
from megasel.data.earlier_runs import EarlierRun
from megasel.data.files.streams import rereadable
from megasel.data.indexed import IndexedDataset
from megasel.data.messages import Log, first_few, log_nothing
from megasel.data.passages import Passages
from megasel.data.sampling.builder import SampleBuilder
from megasel.data.sampling.positions import Mix
from megasel.data.sources import (
    Blend,
    Source,
    SourceGroup,
    TextSource,
    TokenizedSource,
    find_blends,
    has_exact_documents,
    join_texts,
    open_dataset,
    pipes_in,
    sources_in,
    trained_tokenizer,
)
from megasel.data.splits import SplitBuilder, Splits, mock_splits
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.data.tokenizers.base import NullTokenizer
from megasel.errors import UserError

# Each memory mapping holds a file descriptor: two for a dataset, and three for each split's order.
FILES_PER_DATASET = 11
# After a resume with more iterations or other data, a dataset may have a second training order.
FILES_FOR_LATER_EPOCHS = 3
# This many descriptors are left for everything else that the process opens.
SPARE_FILES = 512


@dataclass(frozen=True)
class Corpus:
    """A job's tokenizer and its open datasets."""

    data: DataConfig
    tokenizer: Tokenizer
    # The model needs this many embeddings, which may differ from the tokenizer's number of tokens.
    vocab_size: int
    # Mock data has no cache, no blends and no datasets.
    cache: Cache | None
    # Each blend stands under the name of its flag, such as --data-path.
    blends: dict[str, Blend]
    datasets: dict[Source, IndexedDataset]
    # This is set when the job resumes a run that began before checkpoint format 3.
    earlier_run: EarlierRun | None = None

    @property
    def description(self) -> str:
        """Return a line for the user that names the data and its size."""
        if self.data.mock_data:
            return f"mock data, vocabulary of {self.vocab_size:,}"
        tokens = sum(len(dataset.tokens) for dataset in self.datasets.values())
        sequences = sum(len(dataset) for dataset in self.datasets.values())
        return (
            f"{first_few([source.name for source in self.datasets])}: {tokens:,} tokens in "
            f"{sequences:,} sequences, {self.tokenizer.name} tokenizer, vocabulary of "
            f"{self.vocab_size:,}"
        )

    @property
    def paths(self) -> list[Path]:
        """Return the user's data files. Mock data and the default corpus have none."""
        if not self.data.paths_by_flag:
            return []
        return [path for source in self.datasets for path in source.paths]

    def has_exact_documents(self, source: Source) -> bool:
        """Return whether the source's documents end where its index says, not at end tokens."""
        return has_exact_documents(source, self.datasets[source], self.tokenizer.eod)

    def splits(
        self,
        *,
        seq_length: int,
        seed: int,
        train_samples: int,
        valid_samples: int,
        test_samples: int,
        remaining_samples: range | None = None,
        saved: Mix | None = None,
    ) -> Splits:
        """Return the splits, each with at least the samples asked for, or None if it is unused.

        `remaining_samples` are the training samples that the run has yet to read, by default all of
        them. `saved` is the mix of the checkpoint that was written just before the first of those.
        """
        counts = {"train": train_samples, "valid": valid_samples, "test": test_samples}
        if self.cache is None:
            return mock_splits(self.data, counts, seq_length, self.vocab_size, seed)
        builder = self._split_builder(seq_length, seed, counts, saved)
        splits = builder.build(
            range(train_samples) if remaining_samples is None else remaining_samples
        )
        self.cache.evict(self.data.data_cache_size or DEFAULT_CACHE_BYTES)
        return splits

    def samples_per_epoch(self, seq_length: int) -> int:
        """Return the samples in one pass over all training data. Mock data has no such end."""
        return self._split_builder(seq_length, seed=0, counts={}, saved=None).samples_per_epoch()

    def _split_builder(
        self, seq_length: int, seed: int, counts: dict[str, int], saved: Mix | None
    ) -> SplitBuilder:
        assert self.cache is not None
        return SplitBuilder(
            data=self.data,
            blends=self.blends,
            datasets=self.datasets,
            eod=self.tokenizer.eod,
            earlier_run=self.earlier_run,
            sample_builder=SampleBuilder(
                self.cache, self.vocab_size, seq_length, seed, self.data.long_conversations
            ),
            counts=counts,
            saved=saved,
        )


def open_corpus(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    log: Log,
    text_documents: TextDocuments = "file",
    loaded: Tokenizer | None = None,
    earlier_paths: Sequence[str] = (),
    saved: Mix | None = None,
) -> Corpus:
    """Open the data, and build what the cache lacks. Any number of ranks may do so at once.

    The later arguments come from the checkpoint that the job resumes from. `text_documents` applies
    if the flags give none, and the tokenizer `loaded` replaces the one that they name. The training
    paths `earlier_paths` are read by the earlier rules. `saved` is the checkpoint's mix.
    """
    loaded = loaded or load_tokenizer(tokenizer)
    template = None
    if data.sft:
        loaded = with_chat_template(loaded, data.chat_template)
        template = ChatTemplate(loaded, data.chat_template_date)
    vocab_size = _model_vocab_size(tokenizer, loaded)
    if data.mock_data:
        loaded = loaded or NullTokenizer(vocab_size)
        return Corpus(data, loaded, vocab_size, cache=None, blends={}, datasets={})

    cache = Cache(Path(data.data_cache_path or default_cache_folder()), log)
    if not data.data_cache_path:
        make_private_folder(cache.folder)
    flags = replace(data, text_documents=data.text_documents or text_documents)
    earlier_run = None
    if earlier_paths:
        earlier_run = EarlierRun(earlier_paths, flags, loaded or NullTokenizer(vocab_size), cache)
        earlier_paths = earlier_run.current_paths(saved)
    blends = find_blends(flags, log, earlier_paths)
    _log_ignored_text_flags(data, sources_in(blends), log)
    if not blends and data.sft:
        raise UserError("--sft has no conversations to train on; give --data-path")
    if not blends:
        default = default_source(cache)
        blends = {"--data-path": Blend((SourceGroup(default.name, (default,)),))}

    sources = sources_in(blends)
    _raise_open_file_limit(len(sources))
    # The cache knows text by its content, and that of a pipe is known only once it has been read.
    with rereadable(pipes_in(sources), cache.folder):
        loaded = loaded or _implied_tokenizer(tokenizer, blends, cache)
        datasets = {source: open_dataset(source, loaded, cache, template) for source in sources}
    _check_kinds_of_tokenized_data(datasets, template)
    for source, dataset in datasets.items():
        _refuse_tokens_without_embedding(source, dataset, loaded, vocab_size, cache)
        dataset.spot_check_tokens(vocab_size)
    return Corpus(data, loaded, vocab_size, cache, blends, datasets, earlier_run)


def vocab_size_of(data: DataConfig, tokenizer: TokenizerConfig) -> int:
    """Return the `vocab_size` that `open_corpus` would give, without reading any data."""
    loaded = load_tokenizer(tokenizer)
    if loaded is None and tokenizer.vocab_size is None:
        # The default size is right only for raw text, so look at what the paths name.
        _refuse_tokenized_sources(sources_in(find_blends(data, log_nothing)))
    return _model_vocab_size(tokenizer, loaded)


def _model_vocab_size(config: TokenizerConfig, loaded: Tokenizer | None) -> int:
    if loaded is None:
        return config.vocab_size or DEFAULT_TRAINED_VOCAB_SIZE
    return max(loaded.min_embeddings, config.vocab_size or loaded.vocab_size)


def _log_ignored_text_flags(data: DataConfig, sources: Sequence[Source], log: Log) -> None:
    has_text_flag = data.skip_bad_lines or data.text_documents or data.json_key != "text"
    if has_text_flag and not any(isinstance(source, TextSource) for source in sources):
        log("ignoring --json-key, --text-documents and --skip-bad-lines: no path names raw text")


def _implied_tokenizer(
    config: TokenizerConfig, blends: dict[str, Blend], cache: Cache
) -> Tokenizer:
    """Return the tokenizer if the flags name none: bare ids for tokens, a trained one for text."""
    sources = sources_in(blends)
    all_tokenized = all(isinstance(source, TokenizedSource) for source in sources)
    if all_tokenized and config.vocab_size and config.kind is None:
        return NullTokenizer(config.vocab_size)
    _refuse_tokenized_sources(sources)
    training = blends.get("--train-data-path") or next(iter(blends.values()))
    text = join_texts([source for source in training.sources if isinstance(source, TextSource)])
    return trained_tokenizer(text, _model_vocab_size(config, None), cache)


def _refuse_tokenized_sources(sources: Sequence[Source]) -> None:
    """Refuse tokenized data whose tokenizer is unknown."""
    tokenized = [source for source in sources if isinstance(source, TokenizedSource)]
    if not tokenized:
        return
    message = (
        f"{tokenized[0].name} is already tokenized; name the tokenizer that wrote it with "
        "--tokenizer-model, or with --vocab-file and --merge-file"
    )
    if len(tokenized) == len(sources):
        message += ", or give only its --vocab-size"
    raise UserError(message)


def _check_kinds_of_tokenized_data(
    datasets: dict[Source, IndexedDataset], template: ChatTemplate | None
) -> None:
    """Refuse tokenized data that the run would misread. The cache prepares raw text to suit it."""
    tokenized = [source for source in datasets if isinstance(source, TokenizedSource)]
    # A digest reads the whole vocabulary, so it is made only if it is needed.
    digest = template.digest() if template and tokenized else None
    for source in tokenized:
        check_kind_of_data(source.name, datasets[source], digest)


def _refuse_tokens_without_embedding(
    source: Source, dataset: IndexedDataset, tokenizer: Tokenizer, vocab_size: int, cache: Cache
) -> None:
    """Refuse data with a token that the tokenizer has and the model lacks.

    Published tokenizers often have a few added tokens beyond the embedding, such as <pad>. A single
    one in the text would otherwise stop the run hours later.
    """
    if tokenizer.vocab_size <= vocab_size:
        return
    highest = Passages.of(dataset, cache, tokenizer.eod).highest_token
    if vocab_size <= highest < tokenizer.vocab_size:
        raise UserError(
            f"{source.name} holds {tokenizer.decode([highest])!r}, which is token {highest}, but "
            f"the model has embeddings for only {vocab_size:,} tokens; take it out of the text, or "
            "enlarge the model with resize_token_embeddings() in transformers, or with --vocab-size"
        )


def _raise_open_file_limit(dataset_count: int) -> None:
    """Raise the soft limit, whose usual 1,024 is too low for a blend of a hundred datasets."""
    for_datasets = FILES_PER_DATASET * dataset_count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or for_datasets <= soft // 2:
        return
    needed = for_datasets + SPARE_FILES
    wanted = needed + FILES_FOR_LATER_EPOCHS * dataset_count
    if hard != resource.RLIM_INFINITY:
        if hard < needed:
            raise UserError(
                f"{dataset_count:,} datasets need about {needed:,} open files, but the limit is "
                f"{hard:,}; have it raised (ulimit -Hn), or merge some datasets"
            )
        wanted = min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
