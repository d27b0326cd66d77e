"""The routers' figures on the console, in the metrics file and in TensorBoard."""

from contextlib import closing

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megasel.config.reading import parse_config
from megasel.reporting.console import Console, Forecast
from megasel.reporting.load_plot import load_image
from megasel.reporting.records import Routing
from megasel.reporting.tensorboard import TensorBoard
from tests.checkpoint.runs import MOCK, checkpoint, tensors_in, train
from tests.experts.models import EVERYTHING
from tests.reporting.records import make_record

FLAGS = MOCK + EVERYTHING + "--num-layers 4 --train-iters 3 --log-interval 1 "
NAMES = ("seq_load_balancing_loss", "z_loss")


def routing(scale=1.0):
    losses = {"aux_loss": scale * np.array([1.0, 2.0]), "global_aux_loss": np.array([3.0, 5.0])}
    return Routing([1, 3], np.array([[4, 4, 4, 4], [10, 2, 4, 0]]), losses)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def run(folder):
    return train(f"{FLAGS} --moe-per-layer-logging --save {folder}")


def test_tensorboard_and_its_listeners_get_megatrons_names(tmp_path):
    heard = {}
    with closing(TensorBoard(tmp_path, 1, resumed_at=0, goes_back=False, per_layer=True)) as board:
        board.listeners.append(lambda tag, value, _step: heard.update({tag: value}))
        board.write(make_record(1, routing=routing()))
        board.write(make_record(2, routing=routing(np.nan), skipped=True))
    assert {tag: value for tag, value in heard.items() if "balanc" in tag} == {
        "load_balancing_loss": 1.5,
        "global_load_balancing_loss": 4,
        "expert_imbalance": 2.5,
        "moe/load_balancing_loss_layer_1": 1,
        "moe/load_balancing_loss_layer_3": 2,
        "moe/global_load_balancing_loss_layer_1": 3,
        "moe/global_load_balancing_loss_layer_3": 5,
    }


def test_the_console_has_the_means_of_the_iterations_that_were_not_skipped(capsys):
    config = parse_config(["--log-interval", "3"])
    console = Console(config.logging, 3, Forecast(3, config.batch_sizes, 8, 100))
    for iteration, scale in enumerate([1, np.nan, 3], 1):
        console.write(make_record(iteration, routing=routing(scale), skipped=iteration == 2))
    assert (
        "lm loss: 1.000000E+00 | load_balancing_loss: 3.000000E+00 | global_load_balancing_loss: "
        "4.000000E+00 | expert_imbalance: 2.500000E+00 | loss scale"
    ) in capsys.readouterr().out


def test_every_output_of_a_run_has_the_same_figures(run, folder):
    events = EventAccumulator(str(folder / "tensorboard"), {"images": 0}).Reload()
    for name in (*NAMES, "expert_imbalance"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx(run.column(name))
        assert all(f"| {name}: {value:.6E} |" in run.output for value in run.column(name))
    for name in NAMES:
        tags = [f"moe/{name}_layer_{layer}" for layer in (1, 2, 3)]
        assert np.mean([run.column(tag) for tag in tags], 0) == pytest.approx(run.column(name))
        assert set(tags) <= set(events.Tags()["scalars"])
    drawn = [[each.step for each in events.Images(tag)] for tag in ("moe/load", "memory/timeline")]
    assert drawn[0] == drawn[1] != []


def test_the_losses_are_logged_apart_and_without_their_coefficients(run):
    first = run.metrics[0]
    # A new router's logits are near 0, so its scores are nearly even.
    assert first["seq_load_balancing_loss"] == pytest.approx(1, abs=0.05)
    assert first["z_loss"] == pytest.approx(np.log(8) ** 2, abs=0.1)
    plain = train(FLAGS.replace("--moe-aux-loss-coeff 0.1", "") + "--moe-z-loss-coeff 0")
    assert plain.metrics[0]["loss"] == first["loss"]
    assert plain.metrics[0]["grad_norm"] != first["grad_norm"]
    added = first.keys() - plain.metrics[0].keys()
    assert added == {*NAMES, *(f"moe/{name}_layer_{i}" for name in NAMES for i in (1, 2, 3))}


def test_a_run_names_its_experts_their_layout_and_its_active_parameters(run, folder):
    total = active = 0
    for key, tensor in tensors_in(checkpoint(folder, 3)).items():
        if key.startswith("model.") and not key.endswith("router.bias"):
            is_routed = ".experts." in key or ".output_biases." in key
            total += tensor.numel()
            active += tensor.numel() * 3 // 8 if is_routed else tensor.numel()
    assert f"weights: {total:,} parameters ({active:,} active for a token)" in run.output
    assert "experts: 8 of width 16 in 3 of 4 layers; a token uses 3, by sigmoid" in run.output
    assert "(experts: EP 1, TP 1, DP 1)" in run.output


def test_the_picture_is_red_for_a_full_expert_blue_for_a_light_one_and_black_for_an_idle_one():
    image = load_image(routing(), iteration=1).astype(int)
    height, width, _ = image.shape
    columns = [int(share * width) for share in (0.15, 0.35, 0.55, 0.75)]
    even_layer, uneven_layer = image[int(0.38 * height), columns], image[int(0.7 * height), columns]
    full, light, even, idle = uneven_layer
    assert (even_layer == even).all()
    assert np.ptp(even) < 10 < min(full[0] - full[2], light[2] - light[0])
    assert not idle.any()
