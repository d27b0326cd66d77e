"""A run's training samples across its resumes, and what the user is told when they change.

A run starts with Megatron's blend. If a later job changes the data or the weights, a new mix comes
into force at that sample, and each dataset in it goes on from its saved position.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from megasel.data.messages import first_few
from megasel.data.sampling.blending import CatchUpBlendOrder, ProportionalBlendOrder
from megasel.data.sampling.builder import DatasetPart, SampleBuilder, SplitData, samples_requested
from megasel.data.sampling.order import count_epochs
from megasel.data.sampling.positions import History, Mix, OrderKey, Position
from megasel.data.sampling.samples import BlendedSamples, OffsetSamples, Samples

# Shares are multiplied by this to give the whole numbers that `ProportionalBlendOrder` takes.
SHARE_SCALE = 1 << 60
# A notice names at most this many of a mix's weights.
MAX_NAMED_WEIGHTS = 6


@dataclass(frozen=True)
class DatasetShare:
    """What one path of the training data contributes."""

    name: str
    # Of the samples that the run has yet to read, the path gives this fraction and this number.
    share: float
    samples: int
    # It will have been read this many times when the run ends, counting earlier jobs too.
    epochs: float


class TrainingPath(NamedTuple):
    """One path of the training data, with the keys of the datasets that it names."""

    name: str
    keys: list[OrderKey]


@dataclass(frozen=True)
class TrainingData:
    """The training samples of one job, and the mix that they follow."""

    # This is the mix at the job's first sample.
    mix: Mix
    # The samples are numbered as in the whole run. Those that earlier jobs read may be unreadable.
    samples: Samples
    paths: list[TrainingPath]

    def mix_at(self, consumed: int) -> Mix:
        """Return what a checkpoint stores after that many samples of the run."""
        draws = iter(self.samples.draws(consumed))
        groups = []
        for group in self.mix.groups:
            groups.append([replace(each, drawn=each.before + next(draws)) for each in group])
        return replace(self.mix, groups=groups)

    def shares(self, remaining_samples: range) -> list[DatasetShare]:
        """Return what each path contributes to the samples `remaining_samples`."""
        at_start = {
            position.key: position for position in self.mix_at(remaining_samples.start).positions
        }
        at_end = {
            position.key: position for position in self.mix_at(remaining_samples.stop).positions
        }
        # Epochs also count what was read under another sequence length, seed or split.
        tokens_read = Counter[str]()
        for position in (*at_end.values(), *self.mix.dropped):
            tokens_read[position.contents] += position.drawn * position.seq_length
        shares = []
        for path in self.paths:
            samples = sum(at_end[key].drawn - at_start[key].drawn for key in path.keys)
            epoch_tokens = sum(at_end[key].tokens for key in path.keys)
            epochs = sum(tokens_read[key.contents] for key in path.keys) / epoch_tokens
            shares.append(
                DatasetShare(path.name, samples / max(1, len(remaining_samples)), samples, epochs)
            )
        return shares


def build_training_data(
    builder: SampleBuilder,
    data: SplitData,
    count: int,
    consumed: int,
    saved: Mix | None,
    history: History,
) -> TrainingData:
    """Return at least `count` samples. `saved` is the checkpoint's mix after `consumed` of them."""
    groups = _unread_positions(data, builder.seq_length, builder.seed, saved)
    positions = [position for group in groups for position in group]
    if data.weights is None:
        mix = Mix(start=0, samples=count, weights=None, groups=[positions], dropped=[])
    else:
        mix = Mix(start=0, samples=count, weights=list(data.weights), groups=groups, dropped=[])

    if saved is None or not consumed:
        mix = _start_mix(mix)
    elif mix.has_same_blend(saved):
        mix = _continue_mix(mix, saved)
    else:
        mix = _change_mix(mix, saved, consumed)

    parts = {position.key: part for position, part in zip(positions, data.parts, strict=True)}
    size = max(count, consumed) if saved else count
    if mix.start == 0:
        samples = _megatron_blend(builder, mix, parts, size)
    else:
        samples = _changed_blend(builder, mix, parts, size)
    paths = [
        TrainingPath(name, [position.key for position in group])
        for name, group in zip(data.paths, groups, strict=True)
    ]
    return TrainingData(replace(mix, history=history), samples, paths)


def _unread_positions(
    data: SplitData, seq_length: int, seed: int, saved: Mix | None
) -> list[list[Position]]:
    """Return a position at the start of each part, with the `contents` that `saved` knows it by."""
    saved_positions = saved.all_positions if saved else []
    saved_checksums = {position.contents: position.checksum for position in saved_positions}
    copies = Counter[str]()

    def contents_of(part: DatasetPart) -> str:
        contents = part.dataset.fingerprint()
        if part.packs and (part.dataset.lengths[part.packs.sequences] > seq_length).any():
            contents += ".cut"
        # A blend may name the same tokens twice, and then reads each copy on its own.
        copies[contents] += 1
        if copies[contents] > 1:
            contents = f"{contents}-{copies[contents]}"
        # A small edit leaves the fingerprint as it was, but changes the checksum.
        edited = f"{contents}.{part.checksum}"
        is_newly_edited = saved_checksums.get(contents) not in (None, part.checksum)
        return edited if is_newly_edited or edited in saved_checksums else contents

    def position_of(part: DatasetPart) -> Position:
        return Position(
            name=part.name,
            is_joined=part.is_joined,
            contents=contents_of(part),
            first_sequence=part.sequences.start,
            end_sequence=part.sequences.stop,
            tokens=part.token_count,
            seq_length=seq_length,
            seed=seed,
            checksum=part.checksum,
            has_earlier_rules=part.has_earlier_rules,
            is_chat=part.dataset.is_chat,
        )

    return [[position_of(part) for part in group] for group in data.groups]


def _start_mix(mix: Mix) -> Mix:
    """Give each dataset of a new run the order that Megatron would build for it."""
    requested = iter(samples_requested(mix.token_counts, mix.weights, mix.samples))

    def started(position: Position) -> Position:
        epochs = count_epochs(position.tokens, position.seq_length, next(requested))
        return replace(position, epochs=epochs.total, last_apart=epochs.last_apart, passes=1)

    return replace(mix, groups=[[started(position) for position in group] for group in mix.groups])


def _continue_mix(mix: Mix, saved: Mix) -> Mix:
    """Return the saved mix, with the names and the length that `mix` has."""
    current = {position.key: position for position in mix.positions}
    groups = [[_updated(old, current[old.key]) for old in group] for group in saved.groups]
    return replace(saved, samples=mix.samples, groups=groups)


def _change_mix(mix: Mix, saved: Mix, consumed: int) -> Mix:
    """Return a new mix from sample `consumed` on, where each dataset goes on from its position."""
    unclaimed = {position.key: position for position in saved.all_positions}
    if saved.repeats_its_order:
        # Each dataset finishes the pass over Megatron's order that it is in.
        for position in saved.positions:
            passes_begun = -(-position.drawn // position.order_size)
            unclaimed[position.key] = replace(position, passes=max(1, passes_begun))

    def carried_over(position: Position) -> Position:
        old = unclaimed.pop(position.key, position)
        return replace(_updated(old, position), before=old.drawn)

    groups = [[carried_over(position) for position in group] for group in mix.groups]
    dropped = [position for position in unclaimed.values() if position.drawn]
    return replace(mix, start=consumed, groups=groups, dropped=dropped)


def _updated(old: Position, current: Position) -> Position:
    """Return the saved position with what this job knows about its dataset."""
    return replace(
        old,
        name=current.name,
        checksum=current.checksum,
        has_earlier_rules=current.has_earlier_rules,
    )


def _megatron_blend(
    builder: SampleBuilder, mix: Mix, parts: Mapping[OrderKey, DatasetPart], count: int
) -> Samples:
    """Return Megatron's blend. Its order does not depend on `count`, so a run may grow longer."""
    requested = samples_requested(mix.token_counts, mix.weights, count)
    datasets = [
        builder.continued(parts[position.key], position, samples or position.order_size)
        for position, samples in zip(mix.positions, requested, strict=True)
    ]
    return builder.blend(datasets, mix.token_counts, mix.weights, count)


def _changed_blend(
    builder: SampleBuilder, mix: Mix, parts: Mapping[OrderKey, DatasetPart], count: int
) -> Samples:
    """Return the blend of a mix that came into force after the run's start."""
    steps = count - mix.start
    order = ProportionalBlendOrder([round(share * SHARE_SCALE) for share in mix.shares])
    groups = []
    for group, group_steps in zip(mix.groups, order.counts(steps), strict=True):
        group_order = _order_by_size(group)
        datasets = [
            builder.continued(parts[position.key], position, samples)
            for position, samples in zip(group, group_order.counts(group_steps), strict=True)
        ]
        groups.append(BlendedSamples(group_steps, datasets, group_order))
    return OffsetSamples(count, mix.start, BlendedSamples(steps, groups, order))


def _order_by_size(group: Sequence[Position]) -> CatchUpBlendOrder:
    """Return an order in which the datasets share by size, once all have finished an epoch.

    Without that catching up, old shards would repeat before new ones had been read.
    """
    epoch = min(position.epochs_before for position in group) + 1
    owed = [max(0, position.end_of_epoch(epoch) - position.before) for position in group]
    return CatchUpBlendOrder(owed, ProportionalBlendOrder([position.tokens for position in group]))


class MixChanges:
    """Compares a checkpoint's mix with the one that a job resumes with, for the user."""

    def __init__(self, saved: Mix, mix: Mix) -> None:
        self._saved = saved
        self._mix = mix
        self._new: list[Position] = []
        self._returned: list[Position] = []
        self._renames: list[str] = []
        # These datasets start again from their beginning. They are listed by the cause.
        self._restarted: dict[str, list[Position]] = defaultdict(list)

        # A dataset may have several saved positions. The most recent one comes first.
        latest = {position.contents: position for position in reversed(saved.all_positions)}
        saved_keys = {position.key for position in saved.positions}
        contents_in_use = {position.contents for position in mix.positions}
        names_out_of_use = {
            old.name for old in latest.values() if old.contents not in contents_in_use
        }
        for position in mix.positions:
            old = latest.get(position.contents)
            if old is None and position.name in names_out_of_use:
                self._restarted["the contents differ"].append(position)
            elif old is None:
                self._new.append(position)
            elif old.key != position.key:
                self._restarted[_cause_of_restart(old, position)].append(position)
            elif position.key not in saved_keys:
                self._returned.append(position)
            elif old.name != position.name:
                self._renames.append(f"{old.name} is now {position.name}")

        restarted_names = {each.name for group in self._restarted.values() for each in group}
        self._dropped = [
            old
            for old in saved.positions
            if old.contents not in contents_in_use and old.name not in restarted_names
        ]

    def warnings(self) -> Iterator[str]:
        """Yield the changes after which the run may read text again that it has read."""
        for cause, positions in self._restarted.items():
            yield (
                f"the data order has changed for {_names(positions)}: {cause}. The position in "
                "the checkpoint does not carry over, so text that the run has read may come again"
            )
        joined = [position for position in (*self._new, *self._dropped) if position.is_joined]
        if joined and self._new and self._dropped:
            yield (
                f"the data order has changed: {joined[0].name} is one dataset, so its files have "
                "no positions of their own, and those that the run has read come again. Raw text "
                "with a weight before each path has a position for each"
            )

    def notices(self) -> Iterator[str]:
        """Yield the changes that keep every position."""
        if self._renames:
            renames = first_few(self._renames)
            yield f"the same data under another name keeps its position: {renames}"
        is_new_mix = self._mix.start != self._saved.start
        if not is_new_mix and self._mix.samples != self._saved.samples:
            yield "the run's length has changed; its datasets keep their order and position"
        old_shares = _describe_shares(self._saved)
        new_shares = _describe_shares(self._mix)
        # If the only change is that some datasets restart, `warnings` has described it.
        if is_new_mix and not (self._restarted and old_shares == new_shares):
            datasets = "other datasets" if self._restarted else "datasets"
            yield (
                f"the data mix changes at sample {self._mix.start:,}, from {old_shares} to "
                f"{new_shares}; {datasets} go on from their positions"
            )
        if self._dropped:
            yield f"dropped from the mix, with the position kept: {_names(self._dropped)}"
        if self._returned:
            yield f"back in the mix, at the position that was kept: {_names(self._returned)}"
        if self._new:
            notice = f"new in the mix: {_names(self._new)}"
            if self._dropped:
                notice += "; any text that it shares with the dropped data comes again"
            yield notice
        if is_new_mix and self._has_uneven_group():
            yield (
                "datasets that share by size all finish an epoch before any starts another, so "
                "those that are behind get more at first; to set the shares, give each a weight"
            )

    def _has_uneven_group(self) -> bool:
        """Return whether some group's datasets may be at different points of an epoch.

        They are level only if they all come from one group of the saved mix, or are all unread.
        """
        saved_group_of: dict[OrderKey, int] = {}
        for number, group in enumerate(self._saved.groups):
            for position in group:
                saved_group_of[position.key] = number

        def origin(position: Position) -> Hashable:
            if position.key in saved_group_of:
                return saved_group_of[position.key]
            return "returned" if position.before else "unread"

        return any(len(set(map(origin, group))) > 1 for group in self._mix.groups)


def _cause_of_restart(old: Position, new: Position) -> str:
    causes = []
    if old.seq_length != new.seq_length:
        causes.append(f"--seq-length was {old.seq_length} and is now {new.seq_length}")
    if old.seed != new.seed:
        causes.append(f"--seed was {old.seed} and is now {new.seed}")
    if (old.first_sequence, old.end_sequence) != (new.first_sequence, new.end_sequence):
        causes.append("--split or the path's flag gives training another part of the data")
    return ", ".join(causes)


def _names(positions: Sequence[Position], shown: int = 3) -> str:
    return first_few([position.name for position in positions], shown)


def _describe_shares(mix: Mix) -> str:
    if mix.weights is None:
        names = _names(mix.positions)
        return f"{names} by size" if len(mix.positions) > 1 else names
    terms = [
        f"{100 * share:.4g}% {_names(group, 1)}"
        for share, group in zip(mix.shares, mix.groups, strict=True)
    ]
    return first_few(terms, MAX_NAMED_WEIGHTS)
