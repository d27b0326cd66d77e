"""What --skip-train runs instead of the training loop."""

from contextlib import closing

import torch

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.device.memory import MemoryMeter
from megasel.reporting.records import EvaluationKind
from megasel.reporting.reporter import Reporter
from megasel.training.evaluation import evaluate, has_data_for
from megasel.training.health import check_final_losses
from megasel.training.out_of_memory import explaining_out_of_memory
from megasel.training.setup import set_up
from megasel.training.skipping import OUT_OF_MEMORY

KINDS: tuple[EvaluationKind, ...] = ("valid", "test")


def evaluate_only(config: Config, launch: Launch, device: torch.device) -> None:
    """As in Megatron, it reads each set from its start, so all checkpoints get the same samples."""
    with (
        explaining_out_of_memory(launch.rank, lambda: OUT_OF_MEMORY),
        closing(MemoryMeter(device)) as meter,
    ):
        reporter = Reporter(config, is_leader=launch.rank == 0)
        run = set_up(config, launch, meter, reporter)
        run.start.apply(run.trainer, reporter)
        evaluations = []
        for kind in KINDS:
            if has_data_for(run, kind):
                evaluations.append(evaluate(run, kind))
                reporter.show_evaluation(evaluations[-1], names_set=True)
    with run.mesh.failing_together():
        reporter.write_evaluations(run.config, evaluations)
    check_final_losses(evaluations)
