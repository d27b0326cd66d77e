"""Which process groups a rank makes: at 1,024 ranks on torch's fake backend, and on real ones."""

import os
from collections import defaultdict
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from megasel.config.launch import Launch, detect_launch
from megasel.config.reading import parse_config
from megasel.parallel.group import Group
from megasel.parallel.joining import process_group
from megasel.parallel.mesh import GroupMaker, build_mesh
from tests.ranks import on_ranks, words

GPU = torch.device("cuda", 0)
MODEL = "--num-layers 16 --hidden-size 64 --num-attention-heads 8 --distributed-timeout-minutes 3 "
LARGE = MODEL + (
    "--tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --global-batch-size 1024 "
    "--micro-batch-size 1 --num-layers-per-virtual-pipeline-stage 2 --use-distributed-optimizer"
)
# Tensor, four pipeline links, embedding, data and control.
GROUPS = 8
# Of 1,024 ranks: neighbours in every dimension, on the first, a middle and the last stage.
SAMPLE = [stage * 256 + rest for stage in (0, 1, 3) for rest in (0, 1, 8)]


def calls_on_a_gpu(world_size, rank, build):
    """The calls to `new_group` that `build(config, GPU)` makes."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    calls, new_group = [], dist.new_group

    def record(ranks=None, **options):
        local = options.get("use_local_synchronization", False)
        group = new_group(ranks, backend="fake", use_local_synchronization=local)
        calls.append({"ranks": ranks, "name": getattr(group, "group_name", None), **options})
        return group

    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
    nccl = SimpleNamespace(Options=dict)
    with (
        mock.patch.object(dist, "new_group", record),
        mock.patch.object(dist.distributed_c10d, "new_group", record),
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
    ):
        build(parse_config(words(LARGE), world_size), GPU)
    dist.destroy_process_group()
    return calls


def everyones_tensor_groups(config, device):
    dist.new_subgroups(config.parallel.tp)


def counts(build):
    return [len(calls_on_a_gpu(size, size // 2, build)) for size in (128, 1024)]


def test_a_rank_makes_as_many_groups_among_1024_ranks_as_among_128():
    assert on_ranks(1, counts, build_mesh) == [[GROUPS, GROUPS]]
    assert on_ranks(1, counts, everyones_tensor_groups) == [[16, 128]]


def two_meshes(config, device):
    build_mesh(config, device)
    build_mesh(config, device)


def groups_with_several_names(keep_counts_equal):
    if not keep_counts_equal:
        GroupMaker.sit_out = lambda self: Group()
    names = defaultdict(set)
    for rank in SAMPLE:
        made = defaultdict(list)
        for call in calls_on_a_gpu(1024, rank, two_meshes):
            assert call["ranks"] is None or rank in call["ranks"]
            made[tuple(call["ranks"] or ())].append(call["name"])
        for ranks, own_names in made.items():
            assert len(set(own_names)) == len(own_names)
            names[ranks].add(tuple(own_names))
    return sum(len(each) > 1 for each in names.values())


def test_members_agree_on_names_though_middle_stages_have_no_embedding_group():
    assert on_ranks(1, groups_with_several_names, True) == [0]
    assert on_ranks(1, groups_with_several_names, False) != [0]


def test_nccl_groups_are_eager_and_have_the_timeout_and_their_priority():
    (calls,) = on_ranks(1, calls_on_a_gpu, 1024, 0, build_mesh)
    assert {call["timeout"] for call in calls} == {timedelta(minutes=3)}
    *nccl, control = calls
    assert (control["backend"], control["ranks"]) == ("gloo", None)
    assert all(call["device_id"] == GPU and call["use_local_synchronization"] for call in nccl)
    assert [(call["ranks"], call["pg_options"]["is_high_priority_stream"]) for call in nccl] == [
        (list(range(8)), True),
        *[([0, 256, 512, 768], True)] * 4,
        ([0, 768], False),
        (list(range(0, 256, 8)), False),
    ]


def arguments_of_the_default_group():
    with (
        mock.patch("megasel.parallel.joining.choose_device", return_value=GPU),
        mock.patch("megasel.parallel.joining.use_expandable_segments"),
        mock.patch.object(dist, "init_process_group") as start,
        mock.patch.object(dist, "destroy_process_group"),
        process_group(parse_config(words(MODEL)), Launch()),
    ):
        return start.call_args.args, start.call_args.kwargs.get("device_id")


def test_the_default_group_is_bound_to_no_device():
    """torch would make each group by splitting it, and wait for the ranks that are not members."""
    assert on_ranks(1, arguments_of_the_default_group) == [(("nccl",), None)]


def sums_of_ranks(layouts):
    launch = detect_launch(os.environ)
    flags = MODEL + "--distributed-backend gloo --pipeline-model-parallel-size "
    configs = [parse_config(words(flags + layout), launch.world_size) for layout in layouts]
    sums = []
    with process_group(configs[0], launch) as device:
        for config in configs:
            mesh = build_mesh(config, device)
            groups = mesh.tp, mesh.replicas, mesh.pp, mesh.embedding
            sums.append([g.all_reduce(torch.tensor(launch.rank))().item() for g in groups])
            assert mesh.gather(launch.rank) == list(range(launch.world_size))
    return sums


def test_real_ranks_build_one_mesh_after_another():
    layouts = ["4", "2 --tensor-model-parallel-size 2", "4", "1"]
    sums = on_ranks(4, sums_of_ranks, layouts)
    assert sums[0] == [[0, 0, 6, 3], [1, 0, 2, 2], [0, 0, 6, 3], [0, 6, 0, 0]]
    assert sums[1] == [[1, 1, 6, 1], [1, 1, 4, 4], [1, 1, 6, 1], [1, 6, 1, 1]]
