"""Dividing a corpus into training, validation and test samples.

Either --split divides the datasets of --data-path, or each split has a flag of its own.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from megasel.config.data import DEFAULT_SPLIT, SPLIT_NAMES, DataConfig, parse_shares
from megasel.data.chat.packs import check_lengths
from megasel.data.earlier_runs import EarlierRun
from megasel.data.files.listing import is_pattern
from megasel.data.held_out import SplitSeparator
from megasel.data.indexed import IndexedDataset
from megasel.data.messages import count_of, first_few
from megasel.data.passages import Passages
from megasel.data.sampling.builder import DatasetPart, SampleBuilder, SplitData
from megasel.data.sampling.mixing import DatasetShare, TrainingData, build_training_data
from megasel.data.sampling.order import split_ranges
from megasel.data.sampling.positions import History, Mix
from megasel.data.sampling.samples import MockSamples, Samples
from megasel.data.sources import Blend, Source, TextSource, file_starts, has_exact_documents
from megasel.errors import UserError, raise_problems


@dataclass(frozen=True)
class Splits:
    """The samples of a job. A split that the job does not use is None."""

    train: Samples | None
    valid: Samples | None
    test: Samples | None
    # These are lines to show to the user.
    notices: list[str]
    # Under --multiple-validation-sets, these sets by name replace `valid`.
    valid_sets: dict[str, Samples] = field(default_factory=dict)
    # This says what each training path contributes. It is empty for mock data.
    shares: list[DatasetShare] = field(default_factory=list)
    # This gives what a checkpoint stores after so many training samples. Mock data has no mix.
    mix_at: Callable[[int], Mix] | None = None
    # For conversations, this line says how well they fill the training samples.
    packing: str | None = None


def mock_splits(
    data: DataConfig, counts: Mapping[str, int], seq_length: int, vocab_size: int, seed: int
) -> Splits:
    """Return generated samples for each split that has a count and a share of --split."""
    shares = parse_shares(data.split)
    samples: dict[str, Samples] = {}
    for number, split in enumerate(SPLIT_NAMES):
        if counts[split] and shares[number]:
            samples[split] = MockSamples(counts[split], seq_length, vocab_size, seed, number)
    notices = _ineffective_flag_notices(data, counts["valid"], has_validation_files=False)
    return Splits(samples.get("train"), samples.get("valid"), samples.get("test"), notices)


def _ineffective_flag_notices(
    data: DataConfig, valid_samples: int, has_validation_files: bool
) -> list[str]:
    notices = []
    if data.full_validation and not has_validation_files:
        notices.append("--full-validation has no effect: the run validates on no files")
    if data.multiple_validation_sets and not (valid_samples and has_validation_files):
        notices.append("--multiple-validation-sets has no effect: the run validates on no files")
    if data.validation_set_names and not data.multiple_validation_sets:
        notices.append("--validation-set-names has no effect without --multiple-validation-sets")
    return notices


@dataclass
class SplitBuilder:
    """Builds the `Splits` of one job from its open datasets. `Corpus` describes most fields."""

    data: DataConfig
    blends: Mapping[str, Blend]
    datasets: Mapping[Source, IndexedDataset]
    eod: int | None
    earlier_run: EarlierRun | None
    sample_builder: SampleBuilder
    # This is the number of samples that each split needs, by its name.
    counts: Mapping[str, int]
    # This is the mix of the checkpoint that the job resumes from.
    saved: Mix | None
    _notices: list[str] = field(default_factory=list, init=False)

    def build(self, remaining_samples: range) -> Splits:
        """Return the splits of a run that has yet to read these training samples."""
        has_validation_files = self._blend_of("valid") is not None
        self._notices = _ineffective_flag_notices(
            self.data, self.counts["valid"], has_validation_files
        )
        self._check_conversation_lengths()
        by_split, history = self._separate_splits()
        by_split = self._with_packs(by_split)

        training = None
        if "train" in by_split:
            training = self._training_data(by_split["train"], remaining_samples.start, history)
        valid = None
        valid_sets = {}
        if "valid" in by_split and self.data.multiple_validation_sets:
            valid_sets = self._validation_sets(by_split["valid"])
        elif "valid" in by_split:
            valid = self._held_out_samples("valid", by_split["valid"])
            self._note_repeating_order("valid", by_split["valid"])
        test = None
        if "test" in by_split:
            test = self._held_out_samples("test", by_split["test"])
            self._note_repeating_order("test", by_split["test"])

        if training is None:
            return Splits(None, valid, test, self._notices, valid_sets)
        return Splits(
            train=training.samples,
            valid=valid,
            test=test,
            notices=self._notices,
            valid_sets=valid_sets,
            shares=training.shares(remaining_samples),
            mix_at=training.mix_at,
            packing=_packing_summary(by_split["train"], self.sample_builder.seq_length),
        )

    def samples_per_epoch(self) -> int:
        """Return the samples in one pass over all training data, or 0 if there is none."""
        self._check_conversation_lengths()
        data = self._data_of_split("train", self._passages())
        return self._one_pass_size(self._with_packs({"train": data})["train"]) if data else 0

    # Packing conversations.

    def _check_conversation_lengths(self) -> None:
        by_name = {source.name: data for source, data in self.datasets.items() if data.is_chat}
        seq_length = self.sample_builder.seq_length
        if notice := check_lengths(by_name, seq_length, self.data.long_conversations):
            self._notices.append(notice)

    def _with_packs(self, by_split: Mapping[str, SplitData]) -> dict[str, SplitData]:
        """Return the splits with their conversations packed. A part may then be left empty."""
        if not self.data.sft:
            return dict(by_split)
        packed = {}
        for split, data in by_split.items():
            groups = [list(map(self.sample_builder.packed, group)) for group in data.groups]
            if usable := self._with_usable_parts(split, replace(data, groups=groups)):
                packed[split] = usable
        return packed

    # Choosing each split's data.

    @property
    def _uses_split_flag(self) -> bool:
        """Return whether --split divides one blend among the splits."""
        return "--data-path" in self.blends

    def _blend_of(self, split: str) -> Blend | None:
        if not self._uses_split_flag:
            return self.blends.get(f"--{split}-data-path")
        share = parse_shares(self.data.split)[SPLIT_NAMES.index(split)]
        return self.blends["--data-path"] if share else None

    def _separate_splits(self) -> tuple[dict[str, SplitData], History]:
        """Return the data of each split in use, without shared text, and the run's new history."""
        cache = self.sample_builder.cache
        passages = self._passages()
        by_split = {}
        for split, count in self.counts.items():
            split_data = self._data_of_split(split, passages) if count else None
            if split_data:
                by_split[split] = split_data
        for dataset in self._unnamed_earlier_datasets(by_split):
            passages[dataset] = Passages.of(dataset, cache, self.eod)
        separator = SplitSeparator(
            cache,
            passages,
            self.saved,
            self.sample_builder.seq_length,
            divides_training_data=self._uses_split_flag and self._blend_of("train") is not None,
            is_earlier_run=any(source.has_earlier_rules for source in self.datasets),
            notify=self._notices.append,
        )
        return separator.separate(by_split)

    def _passages(self) -> dict[IndexedDataset, Passages]:
        # Digesting a new dataset reads all of it. Each rank takes the datasets in another order,
        # so the ranks share that work through the cache.
        shuffled = random.Random().sample(list(self.datasets.values()), len(self.datasets))
        cache = self.sample_builder.cache
        return {dataset: Passages.of(dataset, cache, self.eod) for dataset in shuffled}

    def _data_of_split(
        self, split: str, passages: Mapping[IndexedDataset, Passages]
    ) -> SplitData | None:
        """Return the split's parts that hold at least one sample, or None if it has no data."""
        blend = self._blend_of(split)
        if blend is None:
            return None
        groups = []
        for group in blend.groups:
            groups.append([self._part_of(source, split, passages) for source in group.sources])
        paths = [group.path for group in blend.groups]
        return self._with_usable_parts(split, SplitData(paths, groups, blend.weights))

    def _with_usable_parts(self, split: str, data: SplitData) -> SplitData | None:
        """Return the split without the parts that hold no sample, or None if it is optional."""
        too_small = [part for part in data.parts if not self._holds_sample(part)]
        if too_small and split == "test" and self._uses_split_flag:
            self._notices.append(f"no test at the end: {self._shortfall(split, too_small[0])}")
            return None
        # The default share of a few conversations may well be none.
        has_default_share = self._uses_split_flag and self.data.split == DEFAULT_SPLIT
        if too_small and split == "valid" and self.data.sft and has_default_share:
            shortfall = self._shortfall(split, too_small[0])
            kept = data.with_only(self._holds_sample)
            outcome = "validation leaves a path out" if kept.groups else "no validation"
            self._notices.append(f"{outcome}: {shortfall}; for some, give --split 90,10")
            return kept if kept.groups else None
        self._refuse_paths_without_a_sample(split, data.groups)
        if too_small:
            names = first_few([part.name for part in too_small])
            self._notices.append(
                f"the {split} split leaves out {names}: too few tokens for a sample"
            )
        return data.with_only(self._holds_sample)

    def _part_of(
        self, source: Source, split: str, passages: Mapping[IndexedDataset, Passages]
    ) -> DatasetPart:
        dataset = self.datasets[source]
        sequences = range(len(dataset))
        if self._uses_split_flag:
            sequences = _share_of(dataset, self.data.split, split)
        return DatasetPart(
            name=source.name,
            dataset=dataset,
            sequences=sequences,
            token_count=dataset.count_tokens(sequences),
            is_joined=isinstance(source, TextSource) and source.is_joined,
            has_exact_documents=has_exact_documents(source, dataset, self.eod),
            checksum=passages[dataset].checksum,
            has_earlier_rules=source.has_earlier_rules,
            file_starts=file_starts(source, dataset),
        )

    def _holds_sample(self, part: DatasetPart) -> bool:
        return part.holds_sample(self.sample_builder.seq_length)

    def _shortfall(self, split: str, part: DatasetPart) -> str:
        if part.dataset.is_chat:
            that_fits = " that fits --seq-length" if part.sequences else ""
            return f"the {split} split of {part.name} has no conversation{that_fits}"
        return (
            f"the {split} split of {part.name} has {part.token_count:,} tokens, but one sample "
            f"takes {self.sample_builder.seq_length + 1:,}"
        )

    def _refuse_paths_without_a_sample(
        self, split: str, groups: Sequence[Sequence[DatasetPart]]
    ) -> None:
        remedy = "give more data" if self.data.sft else "give more data or lower --seq-length"
        if self._uses_split_flag:
            remedy += f", or give it more of --split {self.data.split}"
        if split != "train":
            remedy += ", or turn evaluation off with --eval-iters 0"
        problems = []
        for group in groups:
            # A folder's last shard is often tiny, so one shard that is large enough will do.
            largest = max(group, key=lambda part: part.token_count)
            if not self._holds_sample(largest):
                problems.append(f"{self._shortfall(split, largest)}; {remedy}")
        raise_problems(problems)

    def _unnamed_earlier_datasets(self, by_split: Mapping[str, SplitData]) -> list[IndexedDataset]:
        """Open the old training data that this job does not name, if new held-out data needs it.

        A checkpoint of format 2 keeps no digests of its data. So new held-out data can be compared
        only with the old data itself.
        """
        saved = self.saved
        if self.earlier_run is None or saved is None or saved.history or "train" not in by_split:
            return []
        trained_on = {position.fingerprint for position in saved.all_positions}
        held_out = [
            part for split in by_split if split != "train" for part in by_split[split].parts
        ]
        new_names = [part.name for part in held_out if part.dataset.fingerprint() not in trained_on]
        if not new_names:
            return []

        named = {dataset.fingerprint() for dataset in self.datasets.values()}
        unnamed_datasets = self.earlier_run.open_unnamed_datasets(saved, named)
        available = named | {dataset.fingerprint() for dataset in unnamed_datasets}
        gone = [position for position in saved.positions if position.fingerprint not in available]
        if gone and self._uses_split_flag:
            raise UserError(
                f"{gone[0].name} has changed or is gone, and the checkpoint is too old to say what "
                f"it held, so --split may hold out text of {new_names[0]} that the run has trained "
                "on; go on with the data and --split that the run had and save, and change them "
                "after that; or give --train-data-path and --valid-data-path"
            )
        return unnamed_datasets

    # Putting each split's samples in order.

    def _training_data(
        self, split_data: SplitData, consumed: int, history: History
    ) -> TrainingData:
        with self._reporting_memory_errors("train"):
            training = build_training_data(
                self.sample_builder, split_data, self.counts["train"], consumed, self.saved, history
            )
        if training.mix.repeats_its_order:
            self._note_repeating_order("train", split_data)
        return training

    def _held_out_samples(self, split: str, split_data: SplitData) -> Samples:
        with self._reporting_memory_errors(split):
            is_full_validation = split == "valid" and self.data.full_validation
            if is_full_validation or self._fits_one_evaluation(split_data):
                return self.sample_builder.one_pass(split_data)
            return self.sample_builder.build(split_data, self.counts[split])

    def _validation_sets(self, split_data: SplitData) -> dict[str, Samples]:
        names = _validation_set_names(split_data.paths, self.data.validation_set_names)
        sets = {}
        for name, group in zip(names, split_data.groups, strict=True):
            sets[name] = self._held_out_samples("valid", SplitData([name], [group], weights=None))
        return sets

    @contextmanager
    def _reporting_memory_errors(self, split: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise UserError(
                f"the order of {self.counts[split]:,} {split} samples does not fit in memory; "
                "check --train-iters, --eval-iters and --global-batch-size"
            ) from None

    def _one_pass_size(self, split_data: SplitData) -> int:
        return sum(part.sample_count(self.sample_builder.seq_length) for part in split_data.parts)

    def _fits_one_evaluation(self, split_data: SplitData) -> bool:
        """Return whether held-out conversations are so few that an evaluation reads each once."""
        # A run tests only once, so the test's count is that of one evaluation.
        return self.data.sft and self._one_pass_size(split_data) <= self.counts["test"]

    def _note_repeating_order(self, split: str, split_data: SplitData) -> None:
        """Tell the user if a blend without weights runs out, and starts over in the same order."""
        if split_data.weights is not None or len(split_data.parts) < 2:
            return
        if split != "train" and self._fits_one_evaluation(split_data):
            return
        one_pass = self._one_pass_size(split_data)
        if one_pass < self.counts[split]:
            self._notices.append(
                f"the {split} blend has no weights, so it repeats in the same order after "
                f"{one_pass:,} samples; with weights each epoch is shuffled anew"
            )


def _share_of(dataset: IndexedDataset, shares: str, split: str) -> range:
    """Return the sequences that --split gives to `split`. It keeps a conversation's together."""
    number = SPLIT_NAMES.index(split)
    if not dataset.is_chat:
        return split_ranges(parse_shares(shares), len(dataset))[number]
    edges = np.unique(dataset.document_boundaries)
    conversations = split_ranges(parse_shares(shares), len(edges) - 1)[number]
    return range(int(edges[conversations.start]), int(edges[conversations.stop]))


def _packing_summary(data: SplitData, seq_length: int) -> str | None:
    lengths = [part.dataset.lengths[part.packs.sequences] for part in data.parts if part.packs]
    if not lengths:
        return None
    filled = int(np.minimum(np.concatenate(lengths), seq_length).sum(dtype=np.int64))
    return (
        f"packing: {count_of(sum(map(len, lengths)), 'sequence')} fill "
        f"{filled / data.token_count:.1%} of {count_of(data.token_count // seq_length, 'sample')}"
    )


def _validation_set_names(paths: Sequence[str], given_names: Sequence[str]) -> Sequence[str]:
    """Return the names under which --multiple-validation-sets reports its losses.

    By default a set is named by the last part of its path, so that its loss keeps its name when the
    data moves. If those names are not distinct, the whole paths are used.
    """
    if given_names and len(given_names) != len(paths):
        raise UserError(
            f"--validation-set-names needs one name for each of the {len(paths)} validation sets "
            f"({first_few(paths)}), not {len(given_names)}"
        )
    short_names = [path if is_pattern(path) else (Path(path).name or path) for path in paths]
    candidates = [given_names] if given_names else [short_names, paths]
    for names in candidates:
        if len(set(names)) == len(names):
            return names
    raise UserError("two validation sets have one name; give each its own --validation-set-names")
