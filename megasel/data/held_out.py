"""Keeping a run's splits apart, within one job and across its resumes.

The splits are ranked in the order training, validation, test. Within a job, all the data is at
hand, and a split skips each passage that another file gives to a split before it.

The data of earlier jobs may be gone. So a checkpoint keeps a sample of each split's digests, called
its witnesses. A job is refused if they turn up in another split.

Rows that one file repeats are not looked for, since that is how that corpus was made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megasel.data.cache import Arrays, Cache
from megasel.data.indexed import IndexedDataset
from megasel.data.messages import first_few
from megasel.data.passages import PASSAGES_VERSION, Passages, is_among
from megasel.data.sampling.builder import DatasetPart, SplitData
from megasel.data.sampling.positions import DigestText, History, Mix, RangeKey, UsedRange
from megasel.errors import UserError

# These are the names that messages give the splits.
SPLIT_LABELS = {"train": "training", "valid": "validation", "test": "test"}
# A range is the part of one dataset that one split gets. All ranges of a job share this many
# witnesses, but each gets at least the minimum.
WITNESSES_PER_JOB = 1 << 14
MIN_WITNESSES_PER_RANGE = 64
NO_DIGESTS = np.zeros(0, np.uint64)
CHANGED_SPLITS_REMEDY = (
    "go on with the data and --split that the run had, and give any new rows as another path, "
    "with a weight before each path; or start a new run with --finetune"
)

# For each held-out split, the sorted digests of the passages that it skips.
SkippedDigests = Mapping[str, np.ndarray]


class AssignedPart(NamedTuple):
    """A part of a dataset, with the split that reads it."""

    split: str
    part: DatasetPart
    # This names where the part comes from. Parts of several splits have the same origin only if
    # --split cut them from one dataset.
    origin: str

    @property
    def key(self) -> RangeKey:
        sequences = self.part.sequences
        return RangeKey(self.split, self.part.checksum, sequences.start, sequences.stop)

    def files(self) -> Iterator[tuple[str, range]]:
        """Yield a name for each file that the part covers, and its sequences within the part."""
        sequences = self.part.sequences
        starts = self.part.file_starts or [0]
        for number, (start, stop) in enumerate(pairwise([*starts, sequences.stop])):
            covered = _intersection(range(start, stop), sequences)
            if covered:
                yield f"{self.origin} {number}", covered


class _TooLittleOwnTextError(UserError):
    """So much of a held-out split is in another split that too little is left to evaluate on."""


@dataclass(frozen=True)
class SplitSeparator:
    """Takes shared text out of one job's held-out splits, and checks them against earlier jobs."""

    cache: Cache
    passages: Mapping[IndexedDataset, Passages]
    # This is the mix of the checkpoint that the job resumes from.
    saved: Mix | None
    seq_length: int
    # Whether --split cuts the held-out data from the training data.
    divides_training_data: bool
    # Whether the run began before splits were kept apart. It must still be able to go on.
    is_earlier_run: bool
    notify: Callable[[str], None]

    def separate(self, by_split: Mapping[str, SplitData]) -> tuple[dict[str, SplitData], History]:
        """Return the splits without the text that they share, and the run's new history.

        `by_split` is in the order training, validation, test.
        """
        history = self._saved_history()
        skipped = {split: DigestText.decode(text) for split, text in history.left_out.items()}
        kept: dict[str, SplitData] = {}
        for split, data in by_split.items():
            digests = skipped.get(split, NO_DIGESTS)
            if "train" in kept and not self.divides_training_data:
                digests = np.union1d(digests, self._trained_on_under_format_2(data))
            earlier_parts = self._assign(kept)
            shared = self._shared_digests(self._assign({split: data}), earlier_parts)
            digests = np.union1d(digests, shared)
            try:
                kept[split] = self._split_without(split, data, digests, earlier_parts)
                skipped[split] = digests
            except _TooLittleOwnTextError as error:
                if not self.is_earlier_run:
                    raise
                self.notify(f"the run goes on without its {SPLIT_LABELS[split]} split: {error}")

        parts = self._assign(kept)
        # A job that only evaluates may be pointed at any data, even at the training data.
        if "train" in kept or self.divides_training_data:
            self._check_against_history(history.uses, parts, skipped)
        left_out = {split: DigestText.encode(each) for split, each in skipped.items() if len(each)}
        return kept, History(self._with_own_ranges(history.uses, parts, skipped), left_out)

    def _assign(self, by_split: Mapping[str, SplitData]) -> list[AssignedPart]:
        assigned = []
        for split, data in by_split.items():
            for part in data.parts:
                origin = part.name if self.divides_training_data else f"{split} {part.name}"
                assigned.append(AssignedPart(split, part, origin))
        return assigned

    def _digests(self, part: DatasetPart) -> np.ndarray:
        return self.passages[part.dataset].digests_in(part.sequences)

    def _distinct_digests(self, parts: Sequence[DatasetPart]) -> np.ndarray:
        return np.unique(np.concatenate([self._digests(part) for part in parts]))

    # Within a job.

    def _shared_digests(self, own: list[AssignedPart], earlier: list[AssignedPart]) -> np.ndarray:
        """Return the digests of `own` that the `earlier` splits have from another file."""
        all_parts = [*own, *earlier]
        files = {file for assigned in all_parts for file, _ in assigned.files()}
        if not earlier or len(files) == 1:
            return NO_DIGESTS

        def build() -> Arrays:
            return {"digests": self._find_shared_digests(own, earlier)}

        key = []
        for assigned in all_parts:
            eod = self.passages[assigned.part.dataset].eod
            key.append([assigned.origin, assigned.part.file_starts, eod, *assigned.key])
        sources = [path for assigned in own for path in assigned.part.dataset.paths]
        return self.cache.arrays("shared", PASSAGES_VERSION, key, build, sources)["digests"]

    def _find_shared_digests(
        self, own: list[AssignedPart], earlier: list[AssignedPart]
    ) -> np.ndarray:
        own_digests = self._distinct_digests([assigned.part for assigned in own])
        matches_by_file: dict[str, np.ndarray] = {}
        for file, digests in self._digests_by_file(earlier):
            matches = digests[is_among(digests, own_digests)]
            matches_by_file[file] = np.union1d(matches_by_file.get(file, NO_DIGESTS), matches)
        all_matches = np.concatenate(list(matches_by_file.values()))
        matches, file_counts = np.unique(all_matches, return_counts=True)

        # A match does not count if the only file that has it is the one that it comes from.
        shared = [NO_DIGESTS]
        for file, digests in self._digests_by_file(own):
            candidates = digests[is_among(digests, matches)]
            is_in_same_file = is_among(candidates, matches_by_file.get(file, NO_DIGESTS))
            other_files = file_counts[matches.searchsorted(candidates)] - is_in_same_file
            shared.append(candidates[other_files > 0])
        return np.unique(np.concatenate(shared))

    def _digests_by_file(self, parts: list[AssignedPart]) -> Iterator[tuple[str, np.ndarray]]:
        for assigned in parts:
            for file, sequences in assigned.files():
                yield file, self.passages[assigned.part.dataset].digests_in(sequences)

    def _split_without(
        self, split: str, data: SplitData, digests: np.ndarray, earlier: list[AssignedPart]
    ) -> SplitData:
        """Return the split without the passages `digests`, and tell the user what that costs."""
        groups = [self._group_without(split, group, digests, earlier) for group in data.groups]
        kept = replace(data, groups=groups)
        skipped_tokens = data.token_count - kept.token_count
        if skipped_tokens:
            self.notify(
                f"the {SPLIT_LABELS[split]} split leaves out {skipped_tokens:,} of its "
                f"{data.token_count:,} tokens, whose text is in another split too"
            )
        return kept

    def _group_without(
        self,
        split: str,
        group: Sequence[DatasetPart],
        digests: np.ndarray,
        earlier: list[AssignedPart],
    ) -> list[DatasetPart]:
        """Return the parts of one path without the passages `digests`, if a sample remains."""
        kept = []
        for part in group:
            for other in earlier:
                is_same_data = other.part.checksum == part.checksum
                if is_same_data and _intersection(other.part.sequences, part.sequences):
                    raise _too_little_own_text_error(split, [part], other)
            if len(digests):
                skipped = self.passages[part.dataset].sequences_with(digests, part.sequences)
                skipped_tokens = int(part.dataset.lengths[skipped].sum(dtype=np.int64))
                token_count = part.token_count - skipped_tokens
                part = replace(part, token_count=token_count, skipped_sequences=skipped)
            if part.holds_sample(self.seq_length):
                kept.append(part)
        if not kept:
            shared = np.intersect1d(self._distinct_digests(group), digests)
            counts = [is_among(self._digests(other.part), shared).sum() for other in earlier]
            shares_most = earlier[np.argmax(counts)] if any(counts) else None
            raise _too_little_own_text_error(split, group, shares_most)
        return kept

    # Across resumes.

    @cached_property
    def _passages_by_fingerprint(self) -> dict[str, Passages]:
        return {dataset.fingerprint(): passages for dataset, passages in self.passages.items()}

    def _trained_on_under_format_2(self, data: SplitData) -> np.ndarray:
        """Return the digests of `data` that a checkpoint without a history has trained on."""
        if self.saved is None or self.saved.history:
            return NO_DIGESTS
        own_digests = self._distinct_digests(data.parts)
        found = [NO_DIGESTS]
        for position in self.saved.all_positions:
            passages = self._passages_by_fingerprint.get(position.fingerprint)
            if passages:
                digests = passages.digests_in(position.sequences)
                found.append(digests[is_among(digests, own_digests)])
        return np.concatenate(found)

    def _saved_history(self) -> History:
        """Return the checkpoint's history. Format 2 has none, so one is made from its positions."""
        if self.saved is None:
            return History()
        if self.saved.history:
            return self.saved.history
        used_ranges = []
        positions = self.saved.all_positions
        for position in positions:
            checksum = f"unknown {position.contents}"
            witnesses = NO_DIGESTS
            passages = self._passages_by_fingerprint.get(position.fingerprint)
            if passages:
                checksum = passages.checksum
                digests = passages.digests_in(position.sequences)
                witnesses = _choose_witnesses(digests, len(positions), skipped=NO_DIGESTS)
            key = RangeKey("train", checksum, position.first_sequence, position.end_sequence)
            used_ranges.append(UsedRange.of(position.name, key, DigestText.encode(witnesses)))
        return History(used_ranges)

    def _check_against_history(
        self, used_ranges: list[UsedRange], parts: list[AssignedPart], skipped: SkippedDigests
    ) -> None:
        """Refuse a part that holds text which an earlier job gave to another split."""
        known_keys = {used.key for used in used_ranges}
        new_parts = [assigned for assigned in parts if assigned.key not in known_keys]
        if not used_ranges or not new_parts:
            return
        witnesses_by_range = [np.sort(DigestText.decode(used.witnesses)) for used in used_ranges]
        all_witnesses = np.unique(np.concatenate(witnesses_by_range))
        # Held-out parts are checked first, since evaluating on trained text is the graver error.
        for new in reversed(new_parts):
            dataset_digests = self.passages[new.part.dataset].digests
            in_dataset = np.unique(dataset_digests[is_among(dataset_digests, all_witnesses)])
            part_digests = self._digests(new.part)
            in_part = part_digests[is_among(part_digests, in_dataset)]
            in_part = np.setdiff1d(in_part, skipped.get(new.split, NO_DIGESTS))
            for used, witnesses in zip(used_ranges, witnesses_by_range, strict=True):
                if used.split != new.split:
                    self._check_against_range(
                        used,
                        new,
                        shares_text=bool(is_among(witnesses, in_part).any()),
                        is_new_version=2 * is_among(witnesses, in_dataset).sum() > len(witnesses),
                    )

    def _check_against_range(
        self, used: UsedRange, new: AssignedPart, shares_text: bool, is_new_version: bool
    ) -> None:
        """Refuse `new` if it holds, or may hold, text that `used` gave to another split.

        `shares_text` says that the part has a witness of `used`. `is_new_version` says that its
        whole dataset has most of them.
        """
        part = new.part
        was_trained_on = used.split == "train"
        if used.checksum == part.checksum:
            has_moved = bool(_intersection(used.sequences, part.sequences))
        else:
            # A new corpus may share a document with an old validation set, which does no harm.
            has_moved = shares_text and (was_trained_on or is_new_version)
        if has_moved:
            of_other_data = "" if used.name == part.name else f" of {used.name}"
            raise UserError(
                f"the {SPLIT_LABELS[new.split]} split of {part.name} now holds text from the "
                f"run's earlier {SPLIT_LABELS[used.split]} split{of_other_data}, and no text may "
                f"be in both; {CHANGED_SPLITS_REMEDY}"
            )

        is_edited = used.name == part.name and used.checksum != part.checksum
        # Witnesses show where the cut lies only in a new version of the same rows. Plain text has
        # no rows, so its cut may move by less than a passage.
        cut_is_known = is_new_version and not part.dataset.keeps_documents_whole
        if was_trained_on and self.divides_training_data and is_edited and not cut_is_known:
            raise UserError(
                f"{part.name} has changed since the checkpoint, so its {SPLIT_LABELS[new.split]} "
                "split may hold text that the run has trained on. If all of it is new, give it a "
                f"new name. Otherwise {CHANGED_SPLITS_REMEDY}"
            )

    def _with_own_ranges(
        self, used_ranges: list[UsedRange], parts: list[AssignedPart], skipped: SkippedDigests
    ) -> list[UsedRange]:
        """Return `used_ranges` together with this job's ranges.

        A range that is there already keeps its witnesses, and gets its dataset's current name.
        """
        by_key = {used.key: used for used in used_ranges}
        for assigned in parts:
            key = assigned.key
            if key in by_key:
                witnesses = by_key[key].witnesses
            else:
                digests = self._digests(assigned.part)
                own_skipped = skipped.get(assigned.split, NO_DIGESTS)
                witnesses = DigestText.encode(_choose_witnesses(digests, len(parts), own_skipped))
            by_key[key] = UsedRange.of(assigned.part.name, key, witnesses)
        return [by_key[key] for key in sorted(by_key)]


def _intersection(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _choose_witnesses(digests: np.ndarray, range_count: int, skipped: np.ndarray) -> np.ndarray:
    """Return the witnesses for one of `range_count` ranges, whose passages have `digests`.

    Half come from the range's two ends, since that is where a moved cut shows. The other half are
    spread over all of it.
    """
    count = max(MIN_WITNESSES_PER_RANGE, WITNESSES_PER_JOB // range_count)
    if len(digests) > count:
        spread = digests[np.linspace(0, len(digests) - 1, count // 2, dtype=np.int64)]
        digests = np.concatenate([digests[: count // 4], spread, digests[-(count // 4) :]])
    return np.unique(digests[(digests != 0) & ~is_among(digests, skipped)])


def _too_little_own_text_error(
    split: str, parts: Sequence[DatasetPart], other: AssignedPart | None
) -> _TooLittleOwnTextError:
    """Return the error for `parts` whose text is in `other`, or else in earlier training data."""
    word = SPLIT_LABELS[split]
    names = first_few([part.name for part in parts])
    if other and other.origin == names:
        return _TooLittleOwnTextError(
            f"the {word} split of {names} is also in other files of it, so less than one sample "
            "is left; name only one version of each text, or give --eval-iters 0"
        )
    holder = "the training data"
    if other:
        holder = f"the {SPLIT_LABELS[other.split]} data {other.part.name}"
    return _TooLittleOwnTextError(
        f"the {word} data {names} is also in {holder}, so less than one sample is left; give "
        f"each split text of its own, or name no {word} data, or give --eval-iters 0"
    )
