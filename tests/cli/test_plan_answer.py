"""`megasel plan` says what it assumed, promises no more than training keeps, and prints commands
that run as they stand.
"""

import json
import os
import subprocess

import pytest
from torch.distributed.elastic.utils.api import macros
from torch.distributed.run import parse_args

from megasel.cli.main import main
from megasel.config import megatron
from megasel.config.flag import flags_of
from megasel.config.reading import parse_config
from megasel.config.run import config_groups
from megasel.costs.hardware import KNOWN
from megasel.device.memory import minus_safety_margin
from megasel.reporting.search_report import command_text
from megasel.search.layouts import ParallelLayout
from tests.checkpoint.runs import MOCK, train
from tests.ranks import words

SMALL = "--mock-data --vocab-size 128 --num-layers 1 --hardware H100 "
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 131072,
}
AWKWARD_WORDS = [
    "a$$b",
    "${local_rank}",
    "$local_rank/$HOME$",
    "two words",
    'it\'s "quoted" `date` $(date) \\n; !!',
    "*.[ch]{a,b}",
    "-r",
    "~/run",
    "tab\tand\nline$$",
    os.fsdecode(b"caf\xe9"),
]


@pytest.fixture
def plan(capsys):
    def answer(flags, *more):
        """The JSON, and the text."""
        arguments = ["plan", *words(flags), *map(str, more)]
        assert main([*arguments, "--json"]) == 0
        data = json.loads(capsys.readouterr().out)
        assert main(arguments) == 0
        return data, capsys.readouterr().out

    return answer


def assumed(data, *keys):
    return [(data["assumptions"][key]["value"], data["assumptions"][key]["source"]) for key in keys]


def test_an_imported_models_plan_marks_what_nobody_chose(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    data, text = plan("--mock-data --hardware H100 --init-from-hf", tmp_path)
    # The model's 4 layers are the default too.
    assert assumed(data, "num_layers", "vocab_size") == [(4, "model"), (512, "model")]
    assert assumed(data, "seq_length", "precision", "micro_batch_size", "world_size") == [
        (128, "default"),
        ("float32", "default"),
        (8, "default"),
        (1, "default"),
    ]
    assert assumed(data, "recomputation", "hardware") == [("none", "default"), ("H100", "given")]
    verdict = text.splitlines()[-1]
    assert verdict.startswith("This run fits.")
    assert "sequence length 128, precision float32, microbatch 8" in verdict

    chosen = "--seq-length 256 --bf16 --micro-batch-size 2 --mock-data --hardware H100"
    data, text = plan(f"{chosen} --init-from-hf", tmp_path)
    assert assumed(data, "seq_length", "precision") == [(256, "given"), ("bfloat16", "given")]
    assert text.splitlines()[-1] == "This run fits."


def test_a_guessed_vocabulary_is_marked_and_nothing_is_promised(plan, tmp_path):
    data, text = plan("--num-layers 1 --hardware H100 --tokenizer-model", tmp_path / "no.model")
    assert assumed(data, "vocab_size")[0][1] == "guess"
    assert len(data["missing_here"]) == 1
    assert "This run fits" not in text
    assert "here training would stop" in text.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--train-iters 10 --lr-warmup-iters 20", "warm-up"),
        ("--train-iters 10 --lr-warmup-iters 20 --search", "warm-up"),
        ("--apex-norms --no-apex", "--apex-norms"),
        ("--finetune", "no weights"),
        ("--skip-train", "no weights"),
        ("--ckpt-step 5", "needs --load"),
        ("--load nowhere --global-batch-size 16 --rampup-batch-size 4 4 100", "must be a multiple"),
    ],
)
def test_a_run_that_training_would_refuse_does_not_fit(plan, flags, cause):
    data, text = plan(SMALL + flags)
    assert not data["fits"]
    assert cause in data["refusals"][0]
    assert "This run fits" not in text
    assert "torchrun" not in text


def test_fine_tuning_needs_its_checkpoint(plan, tmp_path):
    assert plan(SMALL + "--finetune --load", tmp_path)[0]["missing_here"]
    assert not plan(SMALL + "--load", tmp_path)[0]["missing_here"]


def test_a_checkpoint_that_training_would_not_load(plan, tmp_path):
    train(MOCK + f"--train-iters 3 --no-save-optim --save {tmp_path}")
    flags = "--mock-data --hardware H100 --load"
    assert "no optimizer state" in plan(flags, tmp_path)[0]["refusals"][0]
    assert plan(f"--finetune {flags}", tmp_path)[0]["fits"]


def test_a_model_needs_a_tokenizer_only_for_text_and_a_command_needs_data(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "book.txt").write_text("words")
    flags = "--hardware H100 --search --init-from-hf"
    data, text = plan(flags, tmp_path)
    assert not data["missing_here"]
    assert "add your --data-path" in text
    data, text = plan(flags, tmp_path, "--data-path", tmp_path / "book.txt")
    assert "has no tokenizer" in data["missing_here"][0]
    assert "add your --data-path" not in text


def test_the_cuda_context_is_not_promised_to_the_model(plan):
    memory = KNOWN["H100"].memory_bytes
    assert plan(SMALL + f"--memory-budget {memory}")[0]["available_bytes"] == memory - 2**30
    # Training's `auto` starts from what is free once the context is there.
    assert plan(SMALL)[0]["available_bytes"] == minus_safety_margin(memory - 2**30)


def test_a_budget_cannot_give_this_machine_more_memory(capsys):
    flags = "plan --json --mock-data --vocab-size 128 --num-layers 1 --memory-budget 900TiB"
    assert main([*words(flags), "--distributed-backend", "gloo"]) == 0
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert json.loads(capsys.readouterr().out)["available_bytes"] < installed


def as_a_rank_gets(command):
    """The trainer's arguments, after a real shell and torchrun's own parser and macros."""
    script = f'torchrun() {{ printf "%s\\0" "$@"; }}\n{command}'.encode()
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True, timeout=60)
    parsed = parse_args(list(map(os.fsdecode, printed.stdout.split(b"\0")[:-1])))
    assert parsed.training_script == "megasel.pretrain"
    return macros.substitute(parsed.training_script_args, "0")


def printed_for(argv):
    return command_text(argv, ParallelLayout(parse_config([]), frozenset()), 8).partition("\n")[2]


@pytest.mark.parametrize("word", AWKWARD_WORDS)
def test_a_path_reaches_the_trainer_as_it_was_given(word):
    argv = ["--save", word, f"--load={word}"]
    assert as_a_rank_gets(printed_for(argv)) == argv


def test_quoting_for_the_shell_alone_would_lose_dollars():
    assert as_a_rank_gets("torchrun -m megasel.pretrain 'a$$b' '${local_rank}'") == ["a$b", "0"]


def test_torchrun_takes_no_training_flag_for_one_of_its_own():
    own = [flag.name for group in config_groups().values() for flag in flags_of(group)]
    groups = *megatron.IGNORED, *megatron.REFUSED
    others = [name for group in groups for name in megatron.after_equals(group.flags)]
    argv = ["--config", *own, *megatron.RESPELLED_NAMES, *others]
    assert as_a_rank_gets(printed_for(argv)) == argv
    with pytest.raises(SystemExit):
        as_a_rank_gets(printed_for(["--log"]))
