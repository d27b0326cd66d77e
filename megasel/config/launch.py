"""Where this process stands in the job, as its launcher describes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from megasel.errors import UserError

# Below the ports that the kernel hands out by itself. scripts/pretrain.sbatch uses the same.
FIRST_PORT, PORTS = 20000, 10000
# From here on, step ids are those of batch scripts and interactive shells.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
SHELLS = ("sh", "bash", "zsh", "csh", "tcsh", "ksh", "fish")


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # A URL for torch.distributed.rendezvous; None for a lone process.
    rendezvous: str | None = None
    # How often torchrun has restarted its ranks, and SLURM has requeued the job.
    restarts: int = 0
    requeues: int = 0

    @property
    def is_restart(self) -> bool:
        return self.restarts + self.requeues > 0


def detect_launch(environ: Mapping[str, str]) -> Launch:
    """torchrun's variables win, since it may itself be a task of srun."""
    requeues = _number(environ, "SLURM_RESTART_COUNT", 0)
    if "RANK" in environ and "WORLD_SIZE" in environ:
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            if name not in environ:
                raise UserError(
                    f"RANK and WORLD_SIZE are set, but {name} is not; set it, or use torchrun"
                )
        rank, world_size = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
        if not 0 <= rank < world_size:
            raise UserError(
                f"RANK is {rank} and WORLD_SIZE is {world_size}; number the ranks from 0 to "
                "WORLD_SIZE - 1"
            )
        _port(environ)
        return Launch(
            rank=rank,
            world_size=world_size,
            local_rank=_number(environ, "LOCAL_RANK", 0),
            local_world_size=_number(environ, "LOCAL_WORLD_SIZE", 1),
            rendezvous="env://",
            restarts=_number(environ, "TORCHELASTIC_RESTART_COUNT", 0),
            requeues=requeues,
        )
    if not _is_one_of_srun_tasks(environ):
        return Launch(requeues=requeues)
    host = environ.get("MASTER_ADDR") or _first_host(environ.get("SLURM_STEP_NODELIST", ""))
    own_port = (_number(environ, "SLURM_JOB_ID") + _number(environ, "SLURM_STEP_ID")) % PORTS
    port = _port(environ, FIRST_PORT + own_port)
    return Launch(
        rank=_number(environ, "SLURM_PROCID"),
        world_size=_number(environ, "SLURM_STEP_NUM_TASKS"),
        local_rank=_number(environ, "SLURM_LOCALID"),
        local_world_size=_tasks_on_this_node(environ),
        rendezvous=f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}",
        requeues=requeues,
    )


def refuse_srun_shell(environ: Mapping[str, str], launch: Launch, pid: int) -> None:
    """A command in the shell of `srun -n N --pty bash` looks like rank 0, but has no peers.

    Steps and jobs that start from that shell inherit SLURM_PTY_PORT, so it alone proves nothing.
    """
    is_in_shell = (
        "SLURM_PTY_PORT" in environ
        and environ.get("SLURM_JOB_NAME") in SHELLS
        and environ.get("SLURM_STEP_ID") == "0"
        and environ.get("SLURM_TASK_PID") != str(pid)
    )
    if is_in_shell and launch.rank == 0 and launch.rendezvous not in (None, "env://"):
        raise UserError(
            f"this is the shell of `srun --pty`, so only one of its {launch.world_size} tasks "
            "would train; start the ranks with `torchrun "
            "--nproc-per-node N` or `srun --overlap`. If every task does run this command, unset "
            "SLURM_PTY_PORT"
        )


def _is_one_of_srun_tasks(environ: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is a single process."""
    step = _number(environ, "SLURM_STEP_ID", FIRST_SPECIAL_STEP)
    return 0 <= step < FIRST_SPECIAL_STEP and _number(environ, "SLURM_STEP_NUM_TASKS", 1) > 1


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    try:
        return int(environ.get(name) or str(default))
    except ValueError:
        raise UserError(
            f"the variable {name} is {environ.get(name, 'not set')}; it must be a whole number"
        ) from None


def _port(environ: Mapping[str, str], default: int | None = None) -> int:
    port = _number(environ, "MASTER_PORT", default)
    if not 0 <= port < 2**16:
        raise UserError(f"the variable MASTER_PORT is {port}; give a free port below 65536")
    return port


def _first_host(nodes: str) -> str:
    """Of a list such as `rack[1-2]-gpu[07-09,12],spare`."""
    host = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]
    if not host:
        raise UserError("srun did not set SLURM_STEP_NODELIST; set MASTER_ADDR to rank 0's node")
    return host


def _tasks_on_this_node(environ: Mapping[str, str]) -> int:
    """From counts such as `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    node = _number(environ, "SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else 1
