"""What the tests run on ranks. It leaves transformers out, which takes seconds to import."""

import os

from megasel.cli.pretrain import parse_run
from megasel.config.launch import detect_launch
from megasel.errors import UserError
from megasel.parallel.mesh import process_group
from tests.ranks import on_ranks, words
from tests.steps import build_trainer, reader_for


def _first_losses(cases):
    launch = detect_launch(os.environ)
    configs = [parse_run(words(flags), launch.world_size) for flags in cases]
    results = []
    with process_group(configs[0], launch) as device:
        for config in configs:
            try:
                trainer = build_trainer(config, device)
            except UserError as error:
                results.append(str(error))
                continue
            with reader_for(trainer) as reader:
                results.append(trainer.compute_gradients(reader.read(0))[0])
    return results


def first_losses(ranks, cases):
    """For each case, the first batch's loss or the error, which all ranks must agree on."""
    first, *others = on_ranks(ranks, _first_losses, cases)
    assert all(results == first for results in others)
    return first
