"""The commands as users type them, under the real torchrun."""

import re
import shutil
import subprocess
import sys

from megasel.pretrain import main
from tests.ranks import ROOT, launch, read_metrics, torchrun, warnings_in, words
from tests.steps import SELECTIVE, TINY


def pip(*arguments):
    options = ["--quiet", "--no-deps", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *options], check=True)


def test_an_installed_wheel_learns_from_the_default_text(tmp_path):
    source, installed, work = tmp_path / "source", tmp_path / "installed", tmp_path / "work"
    shutil.copytree(ROOT / "megasel", source / "megasel")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip("wheel", source, "--no-build-isolation", "--wheel-dir", tmp_path)
    pip("install", next(tmp_path.glob("*.whl")), "--target", installed)
    for files in ("megasel/**/*.py", "megasel/**/*.toml"):
        names = [{p.relative_to(root) for p in root.glob(files)} for root in (source, installed)]
        assert names[0] == names[1]

    work.mkdir()
    flags = "--recompute-granularity selective --train-iters 20 --eval-interval 10 --eval-iters 2"
    flags += " --distributed-backend gloo"
    done = torchrun(1, "-m", "megasel.pretrain", *flags.split(), cwd=work, package=installed)
    assert done.returncode == 0, done.stdout
    first, second = map(float, re.findall(r"iteration \d+ \| lm loss value: (\S+)", done.stdout))
    assert second < first
    assert re.search(r"\(6\d% saved\)", done.stdout)
    folder = re.search(r"tensorboard --logdir (\S+)", done.stdout)[1]
    assert list((work / folder).glob("events.*"))
    assert not warnings_in(done.stdout)


def test_two_ranks_with_wrong_flags_give_one_message(tmp_path):
    done = torchrun(2, ROOT / "pretrain_gpt.py", "--sead", "1", "--squared-relu", cwd=tmp_path)
    assert done.returncode != 0
    assert done.stdout.count("megasel: error: 2 problems") == 1
    assert not re.search(r'File ".*(pretrain_gpt|megasel/(cli|config)/\w+)\.py"', done.stdout)
    assert not list(tmp_path.iterdir())


def refused_and_then_trained():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")
    flags = TINY + SELECTIVE + "--train-iters 1 --tensorboard-dir café --activation-budget "
    return [main(words(flags + budget)) for budget in ("0.001", "0.5")]


def test_a_script_can_train_after_an_error_and_in_any_locale():
    (statuses,), (output,) = launch(1, refused_and_then_trained)
    assert statuses == [2, 0]
    assert "caf\\xe9" in output


TRAIN_TWICE = """
import gc, sys
from megasel.pretrain import main

for name in ("first", "second"):
    assert main([*sys.argv[1:], "--metrics-file", name, "--tensorboard-dir", "curves"]) == 0
    assert gc.isenabled() and gc.get_freeze_count() == 0
"""


def test_a_script_under_torchrun_can_train_twice_and_gets_its_collector_back(tmp_path):
    script = tmp_path / "twice.py"
    script.write_text(TRAIN_TWICE)
    flags = words(TINY + "--train-iters 1 --distributed-backend gloo")
    done = torchrun(2, script, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "leaked" not in done.stdout
    (first,), (second,) = (read_metrics(tmp_path / name) for name in ("first", "second"))
    assert first["loss"] == second["loss"]
