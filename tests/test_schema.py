"""The manifest, plan and hardware files name each value of the wrong type."""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from megasel.checkpoint.manifest import read_manifest
from megasel.costs.hardware import Hardware, find_hardware
from megasel.errors import UserError
from megasel.planning.plan_file import read_plan
from megasel.schema import load

TESTS = Path(__file__).parent
HARDWARE = {"memory": '"24GiB"', "tflops": 160, "memory_bandwidth": 900, "link-bandwidth": 32.5}


@dataclass
class Stage:
    layer_count: int
    name: str = "unnamed"


@dataclass
class Pipeline:
    stages: list[Stage]


@pytest.mark.quick
def test_nested_records_are_built_with_their_defaults():
    table = {"stages": [{"layer-count": 3}]}
    assert load(Pipeline, table, "p.toml", separator="-") == Pipeline([Stage(3, "unnamed")])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({}, "stages[0].layer_count is missing; give it as a whole number"),
        ({"layer_count": 3, "x": 1}, "unknown key 'stages[0].x'; the keys are layer_count, name"),
    ],
)
def test_a_missing_or_unknown_key_is_named(stage, message):
    with pytest.raises(UserError) as error:
        load(Pipeline, {"stages": [stage]}, "p.json")
    assert str(error.value) == f"p.json: {message}"


def with_each_value_mistyped(value, path=()):
    """Copies of `value` that differ in one place, and the keys that lead there."""
    if path:
        yield path, [[]] if isinstance(value, str | dict) else "text"
    if type(value) is int:
        yield path, True
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for place, wrong in with_each_value_mistyped(value[key], (*path, key)):
                copy = value.copy()
                copy[key] = wrong
                yield place, copy


def test_in_a_manifest_with_a_right_checksum(tmp_path):
    shutil.copy(TESTS / "checkpoint/formats/v1/iter_0000002/checkpoint.json", tmp_path)
    assert read_manifest(tmp_path).iteration == 2
    content = json.loads((tmp_path / "checkpoint.json").read_text())
    del content["crc32"]
    tried = 0
    for place, wrong in with_each_value_mistyped(content):
        if place[0] not in ("format_version", "written_by", "flags"):
            crc = zlib.crc32(json.dumps(wrong, sort_keys=True).encode())
            (tmp_path / "checkpoint.json").write_text(json.dumps(wrong | {"crc32": crc}))
            with pytest.raises(UserError, match=rf"checkpoint\.json(: {place[0]}| is cut)"):
                read_manifest(tmp_path)
            tried += 1
    assert tried > 60


def test_in_a_plan(tmp_path):
    document, path = json.loads((TESTS / "planning/plan-v1.json").read_text()), tmp_path / "plan"
    for _, wrong in with_each_value_mistyped(document):
        path.write_text(json.dumps(wrong))
        with pytest.raises(UserError, match=str(path)):
            read_plan(str(path), [document["ops"]] * 4, document["shape"])


def hardware(folder, changes):
    path = folder / "gpu.toml"
    path.write_text("".join(f"{key} = {value}\n" for key, value in (HARDWARE | changes).items()))
    return find_hardware(str(path))


def test_a_hardware_file_is_read_in_its_units(tmp_path):
    expected = Hardware("4090", 24 << 30, 160e12, 900e9, 32.5e9, 32.5e9, 10e12, is_from_file=True)
    assert hardware(tmp_path, {"name": 4090}) == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tflops", '"160"', "is '160'; give it as a number"),
        ("tflops", "true", "is True; give it as a number"),
        ("tflops", "nan", "is nan; give it as a number"),
        ("tflops", "9" * 400, "give it as a number"),
        ("tflops", "312e12", "must be at most"),
        ("network-bandwidth", "0", "must be at least"),
        ("name", "[1]", "give it as text in quotes"),
        ("memory", "80", "is 80 bytes; give its unit"),
        ("memory", '"lots"', "must be a size"),
    ],
)
def test_in_a_hardware_file(tmp_path, key, value, message):
    with pytest.raises(UserError, match=f"gpu.toml: {key} .*{message}"):
        hardware(tmp_path, {key: value})


def test_a_character_that_cannot_be_seen_is_shown(tmp_path):
    with pytest.raises(UserError, match=r"not valid TOML: .*line 2.*'tflops = \\xa0160'"):
        hardware(tmp_path, {"tflops": "\xa0160"})
