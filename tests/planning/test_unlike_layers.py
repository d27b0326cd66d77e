"""A model with two kinds of layer, of which the first layer is not the larger."""

from dataclasses import replace

import pytest

from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN
from megasel.planning.job import make_planner
from megasel.planning.target import Target
from megasel.search.estimates import Detail, Estimator
from megasel.search.part_costs import PartCosts

MODEL = (
    "--mock-data --bf16 --vocab-size 512 --num-layers 8 --hidden-size 2048 --seq-length 2048 "
    "--num-attention-heads 16 --micro-batch-size 2 --global-batch-size 64 "
    "--pipeline-model-parallel-size 2 "
)
pytestmark = pytest.mark.quick


def config_of(flags=""):
    return parse_config((MODEL + flags).split(), 2)


@pytest.fixture(scope="module")
def target():
    """Its last two layers have an MLP that is seven times as wide."""
    plain = Target.of(config_of(), 512, KNOWN["H100"], gpus_per_node=8)
    narrow = plain.traced(config_of())
    wide = plain.traced(config_of("--ffn-hidden-size 57344"))
    mixed = replace(narrow, layers=narrow.layers[:6] + wide.layers[6:])

    class MixedTarget(Target):
        def traced(self, config):
            return mixed

    return MixedTarget.of(config_of(), 512, KNOWN["H100"], gpus_per_node=8)


def test_the_split_and_the_plan_follow_the_costly_layers(target):
    planner = target.planner(config_of("--pipeline-layer-split auto --memory-budget 70GiB"))
    assert planner.plan().split == (6, 2)
    budget = planner.smallest_budget().bytes
    tight = planner.within(budget).predict()
    assert max(tight.peak_bytes) <= budget
    assert any(layer.recompute for layer in tight.plan.layers)


@pytest.mark.parametrize("split", ["4,4", "6,2", "auto"])
def test_the_search_sees_the_costly_layers(target, split):
    config = config_of(f"--pipeline-layer-split {split}")
    seconds = target.planner(config).predict().step_seconds
    estimate = Estimator(target).of(config, config)
    assert estimate.lower_bound(Detail.OWN_TRACE) <= seconds * (1 + 1e-9)
    assert estimate.seconds(Detail.OWN_TRACE) == pytest.approx(seconds, rel=0.03)


def test_the_order_of_the_layers_changes_no_size_that_is_shared_by_all(target):
    config = config_of()
    graphs = target.graphs(config)

    def shared_sizes(graphs):
        stage, _ = make_planner(config, graphs, "cuda").simulator.stages((4, 4))
        costs = PartCosts(graphs, config.recompute, is_tied=True)
        return stage.hidden_bytes, costs.backward_bytes, costs.layer_weights.elements

    assert shared_sizes(graphs) == shared_sizes(replace(graphs, layers=graphs.layers[::-1]))
