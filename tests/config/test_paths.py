"""The parser expands ~ in every path, so that no other code has to."""

import json
from pathlib import Path

import pytest

from megasel.checkpoint.migrate import migrate
from megasel.config.commands import ExportConfig, PlanConfig, PreprocessConfig
from megasel.config.flag import flags_of
from megasel.config.reading import parse_config
from megasel.config.run import config_groups
from megasel.errors import UserError

NOT_PATHS = {"--split", "--json-key", "--json-keys", "--validation-set-names"}
NOT_PATHS |= {"--wandb-project", "--wandb-exp-name", "--wandb-entity", "--wandb-run-id"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def test_every_flag_that_takes_a_path_expands_it(tmp_path):
    groups = [*config_groups().values(), ExportConfig, PlanConfig, PreprocessConfig]
    flags = [flag for group in groups for flag in flags_of(group)]
    for flag in (
        flag for flag in flags if flag.value_type is str and not (flag.choices or flag.parse)
    ):
        expected = "~/a/" if flag.name in NOT_PATHS else f"{tmp_path}/a/"
        assert flag.convert(["~/a/"]) == ((expected,) if flag.is_list else expected), flag.name


def test_in_a_config_file_and_its_own_path(tmp_path):
    (tmp_path / "run.toml").write_text('data-path = [0.7, "~/a", 0.3, "./~b"]')
    config = parse_config(["--config=~/run.toml"])
    assert config.data.data_path == ("0.7", f"{tmp_path}/a", "0.3", "./~b")


@pytest.mark.parametrize("flag", ["--save", "--config"])
@pytest.mark.parametrize(
    ("path", "message"),
    [("~no-such-user/a", "unknown user"), ("a\0", "NUL"), ("\ud800", "in this locale")],
)
def test_what_cannot_be_a_path_is_refused(flag, path, message):
    with pytest.raises(UserError, match=message):
        parse_config([flag, path])


def test_format_1_recorded_paths_as_typed(tmp_path):
    manifest = Path(__file__).parents[1] / "checkpoint/formats/v1/iter_0000002/checkpoint.json"
    content = json.loads(manifest.read_text())
    content["flags"] |= {"save": "~/run", "data_path": ["1", "~/a"]}
    migrate(content)
    assert content["flags"]["save"] == f"{tmp_path}/run"
    assert content["flags"]["data_path"] == ["1", f"{tmp_path}/a"]
