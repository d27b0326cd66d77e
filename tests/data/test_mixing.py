"""A run whose data is changed on the way. No token comes twice in the data, so each use shows."""

import dataclasses
import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from megasel.config.data import TokenizerConfig
from megasel.data.sampling import blending, mixing
from megasel.data.sampling.blending import MegatronBlendOrder, ProportionalBlendOrder, build_blend
from megasel.data.sampling.mixing import MixChanges
from megasel.data.sampling.order import normalized
from megasel.data.sampling.positions import Mix
from megasel.schema import load
from tests.data.helpers import corpus_of, splits_of, write_documents

LENGTH = 4
TOKENS = {"a": 121, "b": 203, "c": 62, "web/0": 90, "web/1": 47, "web/2": 150}
NAMES = list(TOKENS)
# Dataset k has the tokens from k times this.
SPAN = 1000


def write_numbers(prefix, first, count):
    cuts = np.sort(np.random.default_rng(first).integers(count, size=count // 6))
    documents = np.split(np.arange(first, first + count), cuts)
    return write_documents(prefix, [[each.tolist()] for each in documents])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixing")
    (folder / "web").mkdir()
    for number, (name, count) in enumerate(TOKENS.items()):
        write_numbers(folder / name, number * SPAN, count)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("megasel.data.cache.os.fsync", lambda _: None)


class Run:
    """Jobs that pass on only what a checkpoint does."""

    def __init__(self, folder, forget=lambda mix: mix):
        self.folder, self.forget = folder, forget
        self.saved, self.read = None, []

    def job(self, paths, total, until=None, split="1", tokenizer=None, **options):
        """Read on to sample `until` of a run of `total`."""
        tokenizer = tokenizer or TokenizerConfig(vocab_size=10 * SPAN)
        corpus = corpus_of(self.folder, *paths.split(), split=split, tokenizer=tokenizer)
        options = {
            "seq_length": LENGTH,
            "remaining_samples": range(len(self.read), total),
        } | options
        self.splits = splits = splits_of(corpus, total, saved=self.saved, **options)
        mix = splits.mix_at(len(self.read))
        changes = MixChanges(self.saved or mix, mix)
        self.warnings, self.notices = "\n".join(changes.warnings()), "\n".join(changes.notices())
        self.read += [splits.train[k].tolist() for k in range(len(self.read), until or total)]
        text = json.dumps(dataclasses.asdict(splits.mix_at(len(self.read))))
        self.saved = self.forget(load(Mix, json.loads(text), "the mix"))
        return self

    def samples_of(self, name):
        return [row for row in self.read if row[0] // SPAN == NAMES.index(name)]

    def uses(self, name):
        """Of each token, as an input."""
        inputs = [token % SPAN for row in self.samples_of(name) for token in row[:-1]]
        return np.bincount(inputs, minlength=TOKENS[name])

    def counts(self, start=0):
        return Counter(NAMES[row[0] // SPAN] for row in self.read[start:])


def random_paths(pick):
    paths = pick.sample(["a", "b", "c", pick.choice(["web", "web/[01]"])], pick.randint(1, 4))
    has_weights = pick.random() < 0.7
    return " ".join(f"{pick.randint(1, 9)} {path}" if has_weights else path for path in paths)


def changed_often(run, first_seed, seed):
    """Yields after each job. Half of the first jobs ask for several epochs."""
    first, pick = random.Random(first_seed), random.Random(seed)
    paths, total = random_paths(first), first.choice([12, 25, 150, 300])
    yield run.job(paths, total, first.randint(1, total))
    for _ in range(5):
        paths = paths if pick.random() < 0.3 else random_paths(pick)
        total = len(run.read) + pick.randint(1, 120)
        yield run.job(paths, total, pick.randint(len(run.read) + 1, total))


def is_even(run):
    """No token is two uses ahead of another, but in epochs that Megatron shuffles together.

    The exceptions are the sample across an epoch's end, and the stub that ends Megatron's order.
    """
    for position in (*run.saved.positions, *run.saved.dropped):
        uses = run.uses(position.name)
        if position.epochs - position.last_apart > 1 and uses.sum() < position.order_size * LENGTH:
            if uses.max() > position.epochs:
                return False
            continue
        level = uses.sum() // len(uses)
        if np.sum((uses < level) | (uses > level + 1)) > 2 * LENGTH:
            return False
    return True


@pytest.mark.parametrize("seed", range(12))
def test_no_sample_is_repeated_or_missed_across_changes(folder, seed):
    one, other = Run(folder), Run(folder)
    for run, changes in ((one, 100 + seed), (other, 200 + seed)):
        for _ in changed_often(run, seed, changes):
            assert is_even(run)
            assert not run.warnings
            stored = {each.name: each.drawn for each in (*run.saved.positions, *run.saved.dropped)}
            assert Counter(stored) == run.counts()
    # Whatever the changes, a dataset gives the same samples in turn. Only a first blend without
    # weights decides how often its order comes again.
    first_mix = next(changed_often(Run(folder), seed, 0)).saved
    for name in NAMES:
        pairs = list(zip(one.samples_of(name), other.samples_of(name), strict=False))
        pairs = pairs[: (TOKENS[name] - 1) // LENGTH] if first_mix.repeats_its_order else pairs
        assert all(a == b for a, b in pairs)


def reshuffled(mix):
    """As if the order followed from the new length."""
    return dataclasses.replace(
        mix, groups=[[dataclasses.replace(p, epochs=p.epochs + 1) for p in g] for g in mix.groups]
    )


@pytest.mark.parametrize(
    "forget", [lambda _: None, lambda mix: dataclasses.replace(mix, dropped=[]), reshuffled]
)
def test_control_tokens_come_twice_without_each_part_of_the_record(folder, forget):
    def most_uses(run):
        run.job("1 a 1 b", 30, 24).job("b", 34).job("1 a 1 b", 60)
        return max(run.uses("a").max(), run.uses("b").max())

    assert most_uses(Run(folder)) == 1
    assert most_uses(Run(folder, forget)) > 1


def test_control_uses_are_uneven_without_the_positions(folder):
    def rewound(mix):
        groups = [[dataclasses.replace(p, drawn=p.before) for p in g] for g in mix.groups]
        return dataclasses.replace(mix, groups=groups)

    assert not all(map(is_even, changed_often(Run(folder, rewound), 1, 101)))


@pytest.mark.parametrize("paths", ["a", "3 a 1 web", "a web"])
def test_a_longer_run_keeps_the_order_that_it_began(folder, paths):
    planned, fresh = Run(folder).job(paths, 70), Run(folder).job(paths, 400)
    longer = Run(folder).job(paths, 70, 33).job(paths, 400)
    assert longer.read[:70] == planned.read
    assert is_even(longer)
    assert "keep their order and position" in longer.notices
    # Megatron's own order depends on the length, unless the blend has no weights.
    assert (fresh.read[:70] == planned.read) == (paths == "a web")


@pytest.mark.quick
def test_a_changed_run_resumes_at_any_sample(folder):
    def changed():
        return Run(folder).job("1 a 1 web/[01]", 60, 25)

    whole, broken = changed().job("1 c 3 web 2 a", 200), changed()
    for until in (26, 27, 61, 130, 200):
        broken.job("1 c 3 web 2 a", 200, until)
        assert bool(broken.notices) == (until == 26)
    assert (broken.read, broken.saved) == (whole.read, whole.saved)


def test_the_shares_are_what_the_run_reads(folder):
    run = Run(folder)
    for paths, weights, total in (("3 a 1 web", [3, 1], 80), ("1 a 4 web", [1, 4], 280)):
        start = len(run.read)
        run.job(paths, total)
        for share, weight in zip(run.splits.shares, normalized(weights), strict=True):
            names = [name for name in NAMES if name.startswith(share.name)]
            assert share.samples == sum(run.counts(start)[name] for name in names)
            assert share.share == pytest.approx(weight)
            uses = np.concatenate([run.uses(name) for name in names])
            assert share.epochs == pytest.approx(uses.mean())
    assert "from 75% a, 25% web/0 and 2 more to 20% a, 80% web/0 and 2 more" in run.notices


@pytest.mark.parametrize("weight", ["", "1 "])
def test_new_shards_are_read_before_old_ones_repeat(folder, weight, monkeypatch):
    shards = NAMES[3:]

    def grown():
        one_epoch = sum((TOKENS[name] - 1) // LENGTH for name in shards)
        return Run(folder).job(f"{weight}web/[01]", 25).job(f"{weight}web", one_epoch)

    run = grown()
    for name in shards:
        assert run.uses(name).max() == 1
        assert np.sum(run.uses(name) == 0) <= LENGTH
    assert "new in the mix: web/2" in run.notices
    assert "those that are behind get more" in run.notices
    monkeypatch.setattr(
        mixing, "_order_by_size", lambda g: ProportionalBlendOrder([p.tokens for p in g])
    )
    assert grown().uses("web/0").max() == 2


def test_moved_renamed_or_reordered_data_is_the_same_run(folder, tmp_path):
    for old, new in zip(NAMES[3:], "zyx", strict=True):
        for suffix in (".bin", ".idx"):
            shutil.copy(folder / (old + suffix), tmp_path / (new + suffix))
    moved = Run(folder).job("0.7 a 0.3 web", 90, 40).job(f"3 {tmp_path} 7 a", 90)
    assert moved.read == Run(folder).job("0.7 a 0.3 web", 90).read
    assert not moved.warnings
    assert moved.notices.startswith("the same data under another name keeps its position: web/0")


def test_a_dataset_that_is_named_twice_is_read_twice(folder):
    run = Run(folder).job("1 a 1 a", 20).job("1 a 3 a", 40)
    assert [each.drawn for each in run.saved.positions] == [15, 25]
    assert np.bincount(run.uses("a")).tolist()[1:] == [10 * LENGTH, 15 * LENGTH]


def test_dropping_and_returning_is_said(folder):
    run = Run(folder).job("1 a 1 b", 20).job("b", 30)
    assert "dropped from the mix, with the position kept: a" in run.notices
    assert "back in the mix, at the position that was kept: a" in run.job("1 a 1 b", 40).notices


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seq_length": 5}, "--seq-length was 4 and is now 5"),
        ({"seed": 7}, "--seed was 1234 and is now 7"),
        ({"split": "9,1"}, "--split"),
    ],
)
def test_a_position_that_cannot_carry_over_is_warned_of_once(folder, change, cause):
    run = Run(folder).job("1 a 1 b", 50, 30).job("1 a 1 b", 50, 40, **change)
    assert f"the data order has changed for a, b: {cause}" in run.warnings
    assert not run.notices
    assert not run.job("1 a 1 b", 50, **change).warnings
    assert run.uses("a").max() == 2
    assert run.splits.shares[0].epochs >= run.uses("a").mean() - 1e-9


def test_other_contents_under_the_same_name_lose_only_their_own_position(folder, tmp_path):
    prefix = write_numbers(tmp_path / "edited", 0, TOKENS["a"])
    run = Run(folder).job(f"1 {prefix} 1 b", 50, 30)
    tokens = np.memmap(f"{prefix}.bin", np.uint16)
    tokens[[50, 51]] = tokens[[51, 50]]
    tokens.flush()
    run.job(f"1 {prefix} 1 b", 90)
    assert f"changed for {prefix}: the contents differ" in run.warnings
    assert run.uses("b").max() == 1


def test_raw_text_keeps_a_position_for_each_weighted_path_only(folder, tmp_path):
    one, two = tmp_path / "1.txt", tmp_path / "2.txt"
    for first, path in ((0, one), (SPAN, two)):
        path.write_text(" ".join(map(str, range(first, first + 100))))
    null = {"tokenizer": TokenizerConfig("NullTokenizer", vocab_size=2 * SPAN)}
    weighted, joined = (
        Run(folder).job(f"{one}", 15, **null).job(paths, 35, **null)
        for paths in (f"1 {one} 1 {two}", f"{one} {two}")
    )
    assert (weighted.uses("a").max(), weighted.warnings) == (1, "")
    assert len({token for row in joined.read for token in row[:-1]}) < 35 * LENGTH
    assert "its files have no positions of their own" in joined.warnings


@pytest.mark.quick
def test_what_checkpoints_rely_on_stays_as_it_is(folder, tmp_path):
    """Another digest would lose every saved position, and another shuffle would reorder a run."""
    documents = [[list(range(k, k + 3))] for k in range(0, 30, 3)]
    prefix = write_documents(tmp_path / "pinned", documents)
    run = Run(folder).job("b", 1).job(prefix, 11)
    assert run.saved.positions[0].contents == "e6a13d6a18f2ddb4"
    assert [row[0] for row in run.read[1:]] == [13, 7, 5, 9, 18, 26, 21, 26, 6, 29]


@pytest.mark.parametrize("seed", range(5))
def test_a_blend_order_counts_what_it_draws(seed, monkeypatch):
    monkeypatch.setattr(blending, "LOOK_BACK_STEPS", 7)
    weights = [1, *np.random.default_rng(seed).integers(30, size=3 * seed).tolist()]
    total, proportional = sum(weights), ProportionalBlendOrder(weights)
    megatron = MegatronBlendOrder(len(weights), *build_blend(normalized(weights), total))
    for kind in (proportional, megatron):
        counts = np.zeros(len(weights), int)
        for step in range(total):
            assert kind.counts(step) == counts.tolist()
            assert np.abs(counts - step * np.array(weights) / total).max() < 2
            dataset, draw = kind.at(step)
            assert draw == counts[dataset]
            counts[dataset] += 1
        assert kind.counts(3 * total) == (3 * counts).tolist()
    assert proportional.counts(total) == weights


def test_a_proportional_order_needs_no_list_for_a_trillion_steps():
    weights = np.random.default_rng(0).integers(1, 10**9, 5000).tolist()
    proportional, step = ProportionalBlendOrder(weights), 10**12
    counts, (dataset, draw) = proportional.counts(step), proportional.at(step)
    assert (sum(counts), counts[dataset]) == (step, draw)
    assert counts == pytest.approx(step * np.array(normalized(weights)), abs=2)
