"""`megasel plan`, against published formulas and against real runs."""

import json

import pytest
from matplotlib.image import imread

from megasel.cli.main import main
from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN
from tests.ranks import ROOT, pretrain, words
from tests.steps import PP2, SELECTIVE, SP, TINY, TP2, UNFUSED, ZERO3

# name: (ranks, parameters)
RECIPES = {
    "cpu-demo": (1, 1.07e6),
    "gpt2-124m": (8, 124e6),
    "gpt3-1.3b": (8, 1.31e9),
    "gpt-22b": (8, 22e9),
    "gpt-175b": (64, 175e9),
    "llama-8b": (8, 8.03e9),
    "llama-70b": (256, 70.55e9),
    "llama3.1-8b": (8, 8.03e9),
    "long-8b": (8, 8.21e9),
    "long-cpu": (4, 0.508e6),
    "moe-cpu": (2, 2.29e6),
    "qwen3-8b": (8, 8.19e9),
    "qwen3-30b-a3b": (16, 30.53e9),
}
# That recipe leaves its layout to the search.
LAYOUT_FOR_70B = TP2 + SP + ZERO3 + "--micro-batch-size 1 --memory-budget auto"
HARDWARE = 'name = "Mine"\nmemory = "24GiB"\ntflops = 100\nmemory-bandwidth = 900\n'


@pytest.fixture
def plan(capsys):
    def answer(flags, *more):
        status = main(["plan", "--json", *words(flags), *map(str, more)])
        printed = capsys.readouterr()
        return json.loads(printed.out) if status == 0 else printed.err

    return answer


def recipe(name):
    return "--config", ROOT / "configs" / f"{name}.toml"


def test_every_recipe_is_listed():
    assert {path.stem for path in (ROOT / "configs").glob("*.toml")} == set(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_have_their_size_and_fit_an_h100(plan, name):
    ranks, parameters = RECIPES[name]
    # The budget that this one has for a CPU is less than cuBLAS's workspace.
    budget = "--memory-budget auto" * (name == "long-cpu")
    layout = LAYOUT_FOR_70B * (name == "llama-70b")
    answer = plan(f"--hardware H100 --world-size {ranks} {budget} {layout}", *recipe(name))
    config = parse_config([*words(recipe(name)), *words(layout)], ranks)
    assert answer["parameters"] == pytest.approx(parameters, rel=0.02)
    held = sum(stage["bytes_by_kind"]["optimizer"] / 8 for stage in answer["stages"])
    model = config.model
    in_experts = 0
    if model.num_experts:
        in_one_expert = 3 * model.hidden_size * model.expert_size
        in_experts = sum(model.expert_layers) * model.num_experts * in_one_expert
    expected = (parameters - in_experts) / (config.parallel.tp * config.optimizer_shards)
    expected += in_experts / (config.expert_ranks * config.expert_optimizer_shards)
    assert held == pytest.approx(expected, rel=0.02)
    assert answer["fits"]
    assert 0 < answer["mfu"] < 0.7
    assert sum(stage["layers"] for stage in answer["stages"]) == config.model.num_layers


# Korthikanti et al. 2022: one layer's bytes over sbh, where x is as/h.
FORMULAS = {
    "--sequence-parallel false --recompute-granularity none": lambda x, t: 10 + (24 + 5 * x) / t,
    "--recompute-granularity none": lambda x, t: (34 + 5 * x) / t,
    "--recompute-modules core_attn": lambda x, t: 34 / t,
    "--sequence-parallel false --recompute-granularity full": lambda x, t: 2,
}


# The paper's interleaved first stage holds 1 + (p - 1) / (p m) times the whole model's layers.
@pytest.mark.parametrize(("name", "in_flight"), [("gpt-22b", 48), ("gpt-175b", 96 * (1 + 7 / 24))])
@pytest.mark.parametrize("setting", FORMULAS)
def test_activations_are_the_published_formulas(plan, name, in_flight, setting):
    flags = f"--hardware A100 {UNFUSED} {setting} --global-batch-size 64"
    config = parse_config(words(recipe(name)), 64)
    model = config.model
    sbh = model.seq_length * config.run.micro_batch_size * model.hidden_size
    per_layer = FORMULAS[setting](model.num_attention_heads * 2048 / model.hidden_size, 8)
    planned = plan(flags, *recipe(name))["stages"][0]["activation_bytes"]
    assert planned == pytest.approx(in_flight * sbh * per_layer, rel=0.005)


def test_training_accepts_the_plan_and_holds_what_it_says(plan, tmp_path):
    flags, saved = TINY + PP2 + "--train-iters 2 ", tmp_path / "plan.json"
    answer = plan(flags + SELECTIVE + "--pipeline-layer-split auto --save-recompute-plan", saved)
    row = pretrain(flags + f"--recompute-plan {saved}", 2).metrics[1]
    assert answer["time_source"] == "timed ops"
    assert answer["expected_error"]["basis"] == "this machine"
    assert answer["step_seconds"] > 0
    assert [stage["activation_bytes"] for stage in answer["stages"]] == row["activation_bytes"]
    peaks = [stage["peak_bytes"] for stage in answer["stages"]]
    assert peaks == pytest.approx(row["peak_bytes"], rel=0.03)
    assert all(len(stage["recompute"]) == stage["layers"] for stage in answer["stages"])
    refusal = plan(flags + "--hidden-size 64 --hardware H100 --recompute-plan", saved)
    assert "it was made for --hidden-size 32 (now 64)" in refusal
    assert "(now unfused)" in plan(flags + UNFUSED + "--hardware H100 --recompute-plan", saved)


def test_the_tables_and_the_plot_for_a_device_that_is_too_small(tmp_path, capsys):
    device, picture = tmp_path / "device.toml", tmp_path / "new folder" / "curve.png"
    device.write_text(HARDWARE + "link-bandwidth = 32")
    flags = [*recipe("gpt3-1.3b"), "--recompute-granularity", "none", "--world-size", 8]
    assert main(["plan", *words([*flags, "--hardware", device, "--plot", picture])]) == 0
    text = capsys.readouterr().out
    rows = {line.split()[0]: line for line in text.splitlines() if line.strip()}
    assert text.startswith("8 x Mine")
    assert "NO" in rows["none"]
    assert "NO" in rows["core_attn"]
    assert "yes" in rows["full"]
    assert "does not fit. What would help: --recompute-granularity selective" in text
    assert f"instead of {rows['none'].split()[3]} GiB" in text
    assert "are estimates" in text
    assert imread(picture).std() > 0.05


def test_the_error_to_expect_is_that_of_the_hardware(plan, capsys, tmp_path):
    # A file does not inherit a known GPU's record by taking its name.
    device = tmp_path / "device.toml"
    device.write_text(HARDWARE.replace("Mine", "H100") + "link-bandwidth = 32")
    published = KNOWN["H100"].published_error
    unknown = dict.fromkeys(published._fields)
    for hardware, basis, figures, sentence in (
        ("H100", "published runs", published._asdict(), f"be about {published.mean:.0%} off."),
        ("B200", "no run", unknown, "No run on the B200 has checked"),
        (device, "hardware file", unknown, "rest on your file"),
    ):
        assert plan(TINY, "--hardware", hardware)["expected_error"] == {"basis": basis} | figures
        assert main(["plan", *words(TINY), "--hardware", str(hardware)]) == 0
        assert sentence in capsys.readouterr().out


def test_a_search_gives_the_error_to_expect_with_its_ranking(plan, capsys):
    flags = TINY + "--hardware A100 --search"
    assert plan(flags)["expected_error"]["mean"] == KNOWN["A100"].published_error.mean
    assert main(["plan", *words(flags)]) == 0
    _, ranking = capsys.readouterr().out.split("The fastest layouts that fit")
    assert "Expect step times on the A100 to be about" in ranking


def test_mistakes_in_the_hardware_are_named(plan, tmp_path):
    assert f"give {', '.join(KNOWN)} or a .toml file" in plan("--hardware V100")
    device = tmp_path / "device.toml"
    device.write_text(HARDWARE + "efficiency = 70\nflops = 1")
    message = plan("--hardware", device)
    for problem in ("link-bandwidth is missing", "at most 1", "unknown key 'flops'"):
        assert problem in message


@pytest.mark.quick
def test_the_manuals_worked_example(capsys):
    page = (ROOT / "docs" / "planner.md").read_text()
    command = page.split("```sh\nmegasel ")[1].split("```")[0].replace("\\", "")
    assert main([*command.split(), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    first, last = answer["stages"]
    assert [len(ops) for ops in first["recompute"] + last["recompute"]] == [5, 4, 0, 0]
    assert round(first["peak_bytes"] / 2**20) == 2220 + 2 * 32 + 3236
    for each in (answer, answer["alternatives"]["none"], answer["alternatives"]["full"]):
        assert f" {each['step_seconds'] * 1000:.1f}" in page


def test_the_solvers_own_output_stays_out_of_the_json(capfd):
    flags = (
        "plan --hardware H100 --json --world-size 8 --mock-data --vocab-size 128 --num-layers 24 "
        "--hidden-size 2048 --seq-length 512 --micro-batch-size 1 --global-batch-size 32 "
        f"{PP2} --position-embedding-type rope --pipeline-layer-split auto "
        "--memory-budget 12604801378"
    )
    assert main(words(flags)) == 0
    assert json.loads(capfd.readouterr().out)["fits"]
