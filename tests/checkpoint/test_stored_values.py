"""Files that match their checksums, but hold what no run can have written."""

import json
import pickle
import zlib

import pytest

from megasel.checkpoint.folder import TRACKER
from megasel.checkpoint.reader import open_checkpoint
from megasel.checkpoint.storage import read_metadata
from megasel.errors import UserError
from tests.checkpoint.runs import MOCK, SMALL, checkpoint, copy_run, refusal, train


@pytest.fixture
def path(unbroken, tmp_path):
    return checkpoint(copy_run(unbroken, tmp_path / "run", through=4), 4)


def rewrite(path, keys, value):
    content = json.loads((path / "checkpoint.json").read_text())
    del content["crc32"]
    table = content
    for key in keys[:-1]:
        table = table[key]
    table[keys[-1]] = value
    content["crc32"] = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    (path / "checkpoint.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model num_attention_heads", 0, "must be at least 1"),
        ("model num_attention_heads", 3, "not a multiple"),
        ("model num_layers", 10**9, "must be at most"),
        ("model hidden_dropout", 1.5, "must be below 1"),
        ("model norm_epsilon", -1.0, "must be above 0"),
        ("model no_rope_freq", "__import__('os')", "--no-rope-freq"),
        ("flags lr", -1.0, "must be at least 0"),
        ("flags min_lr", float("nan"), "finite"),
        ("flags seed", "7", "another type"),
        ("flags seed", None, "whole number"),
        ("flags bf16", "no", "switch"),
        ("flags lr_decay_style", "steep", "must be one of"),
        ("flags rampup_batch_size", [1, 0, 5], "above 0"),
        ("flags data_args_path", 5, "another type"),
        ("progress consumed_samples", -4, "at least 0"),
        ("progress optimizer_steps", 5, "iteration is only 4"),
        ("progress loss_scale", 0, "above 0"),
        ("progress schedule peak", -1, "at least 0"),
        ("progress schedule decay_end", 1, "ends before it starts"),
        ("progress schedule counts_from", 17, "starts after"),
        ("global_batch_size", 0, "at least 1"),
        ("vocab_size", -1, "at least 1"),
        ("dtype_name", "load", "one of"),
        ("tokenizer eod", 101, "adds token 101"),
        ("data_order", None, "neither"),
        ("files ../iter_0000002/.metadata", [1, 1], "not inside"),
        ("files /elsewhere", [1, 1], "not inside"),
        ("files", {}, "no checksum"),
    ],
)
def test_an_impossible_value_stops_every_reader(path, key, value, message):
    rewrite(path, key.split(), value)
    with pytest.raises(UserError, match=message):
        open_checkpoint(path.parent, pytest.fail)
    assert f"{path}/checkpoint.json" in refusal(f"{MOCK} --load {path.parent}")


@pytest.fixture(scope="module")
def on_text(tmp_path_factory):
    """The flags of a run on real data, and its folder."""
    root = tmp_path_factory.mktemp("on_text")
    rows = (json.dumps({"text": f"{n} {n + 1} {n + 2} {n + 3}"}) for n in range(40))
    (root / "ids.jsonl").write_text("\n".join(rows))
    flags = f"{SMALL} --data-path {root}/ids.jsonl --tokenizer-type NullTokenizer --vocab-size 50 "
    train(f"{flags} --save {root}/run --exit-interval 2")
    return flags, root / "run"


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["start"], -1, "start is -1"),
        (["start"], 9, "consumed 8 samples"),
        (["groups"], [], "one group"),
        (["groups", 0], [], "one group"),
        (["weights"], [1, 1], "one group"),
        (["weights"], [0], "above 0"),
        (["groups", 0, 0, "tokens"], 0, "tokens 0"),
        (["groups", 0, 0, "epochs"], 0, "epochs 0"),
        (["groups", 0, 0, "passes"], -1, "passes -1"),
        (["groups", 0, 0, "before"], 9, "drawn 8"),
        (["groups", 0, 0, "first_sequence"], 99, "range of sequences"),
        (["history", "uses", 0, "end_sequence"], -1, "range of sequences"),
    ],
)
def test_an_impossible_position_in_the_data_is_refused(on_text, tmp_path, keys, value, message):
    flags, run = on_text
    path = checkpoint(copy_run(run, tmp_path / "run", through=2), 2)
    rewrite(path, ["data_mix", *keys], value)
    assert message in refusal(f"{flags} --load {path}")


def test_control_a_possible_value_is_read(path):
    rewrite(path, ["model", "hidden_dropout"], 0.5)
    assert open_checkpoint(path.parent, pytest.fail).model.hidden_dropout == 0.5


def test_tensors_come_only_from_the_files_that_were_checked(path):
    metadata = read_metadata(path)
    for place in metadata.storage_data.values():
        place.relative_path = f"../iter_0000002/{place.relative_path}"
    (path / ".metadata").write_bytes(data := pickle.dumps(metadata))
    rewrite(path, ["files", ".metadata"], [len(data), zlib.crc32(data)])
    assert "no file of this checkpoint" in refusal(f"{MOCK} --load {path}")


def test_an_iteration_that_is_asked_for_is_not_replaced_by_another(path):
    (path.parent / TRACKER).write_text("3")
    assert "iter_0000003, which is missing" in refusal(f"{MOCK} --load {path.parent}")
    path.rename(checkpoint(path.parent, 3))
    assert "holds iteration 4" in refusal(f"{MOCK} --load {path.parent} --ckpt-step 3")
