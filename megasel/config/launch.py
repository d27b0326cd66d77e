"""Finding this process's rank and rendezvous from the variables that torchrun or srun set."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from megasel.errors import UserError

# Under srun, the rendezvous takes one of PORTS ports from FIRST_PORT on. They lie below those that
# the kernel hands out by itself. scripts/pretrain.sbatch uses the same range.
FIRST_PORT = 20000
PORTS = 10000
# SLURM gives step ids from this one on to batch scripts and interactive shells.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
SHELLS = ("sh", "bash", "zsh", "csh", "tcsh", "ksh", "fish")
ENV_RENDEZVOUS = "env://"


@dataclass(frozen=True)
class Launch:
    """This process's place in the job. The defaults describe a lone process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # A URL for torch.distributed.rendezvous, or None for a lone process.
    rendezvous: str | None = None
    # How often torchrun has restarted its ranks.
    restarts: int = 0
    # How often SLURM has requeued the job.
    requeues: int = 0

    @property
    def is_restart(self) -> bool:
        return self.restarts + self.requeues > 0


def detect_launch(environ: Mapping[str, str]) -> Launch:
    """Return the launch that the environment variables describe."""
    requeues = _integer(environ, "SLURM_RESTART_COUNT", default=0)
    # torchrun's variables come first, since torchrun may itself be a task of srun.
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return _torchrun_launch(environ, requeues)
    if _is_one_of_several_srun_tasks(environ):
        return _srun_launch(environ, requeues)
    return Launch(requeues=requeues)


def refuse_srun_shell(environ: Mapping[str, str], launch: Launch, pid: int) -> None:
    """Refuse to run in the shell of `srun -n N --pty bash`, where no other rank will start.

    A command in that shell looks like rank 0. SLURM_PTY_PORT alone does not identify the shell,
    because steps and jobs that start from it inherit the variable.
    """
    is_in_shell = (
        "SLURM_PTY_PORT" in environ
        and environ.get("SLURM_JOB_NAME") in SHELLS
        and environ.get("SLURM_STEP_ID") == "0"
        and environ.get("SLURM_TASK_PID") != str(pid)
    )
    is_srun_task = launch.rendezvous not in (None, ENV_RENDEZVOUS)
    if is_in_shell and is_srun_task and launch.rank == 0:
        raise UserError(
            f"this is the shell of `srun --pty`, so only one of its {launch.world_size} tasks "
            "would train; start the ranks with `torchrun --nproc-per-node N` or `srun --overlap`. "
            "If every task does run this command, unset SLURM_PTY_PORT"
        )


def _torchrun_launch(environ: Mapping[str, str], requeues: int) -> Launch:
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if name not in environ:
            raise UserError(
                f"RANK and WORLD_SIZE are set, but {name} is not; set it, or use torchrun"
            )
    rank = _integer(environ, "RANK")
    world_size = _integer(environ, "WORLD_SIZE")
    if not 0 <= rank < world_size:
        raise UserError(
            f"RANK is {rank} and WORLD_SIZE is {world_size}; number the ranks from 0 to "
            "WORLD_SIZE - 1"
        )
    _master_port(environ)  # torch reads the port itself, so this call only checks it.
    return Launch(
        rank=rank,
        world_size=world_size,
        local_rank=_integer(environ, "LOCAL_RANK", default=0),
        local_world_size=_integer(environ, "LOCAL_WORLD_SIZE", default=1),
        rendezvous=ENV_RENDEZVOUS,
        restarts=_integer(environ, "TORCHELASTIC_RESTART_COUNT", default=0),
        requeues=requeues,
    )


def _srun_launch(environ: Mapping[str, str], requeues: int) -> Launch:
    host = environ.get("MASTER_ADDR") or _first_host(environ.get("SLURM_STEP_NODELIST", ""))
    if ":" in host:
        host = f"[{host}]"  # A URL has an IPv6 address in brackets.
    offset = (_integer(environ, "SLURM_JOB_ID") + _integer(environ, "SLURM_STEP_ID")) % PORTS
    port = _master_port(environ, default=FIRST_PORT + offset)
    return Launch(
        rank=_integer(environ, "SLURM_PROCID"),
        world_size=_integer(environ, "SLURM_STEP_NUM_TASKS"),
        local_rank=_integer(environ, "SLURM_LOCALID"),
        local_world_size=_tasks_on_this_node(environ),
        rendezvous=f"tcp://{host}:{port}",
        requeues=requeues,
    )


def _is_one_of_several_srun_tasks(environ: Mapping[str, str]) -> bool:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is a single process.
    step = _integer(environ, "SLURM_STEP_ID", default=FIRST_SPECIAL_STEP)
    if not 0 <= step < FIRST_SPECIAL_STEP:
        return False
    return _integer(environ, "SLURM_STEP_NUM_TASKS", default=1) > 1


def _integer(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    """Return a variable as an integer. Without a `default`, the variable must be set."""
    text = environ.get(name, "")
    if not text and default is not None:
        return default
    try:
        return int(text)
    except ValueError:
        raise UserError(
            f"the variable {name} is {environ.get(name, 'not set')}; it must be a whole number"
        ) from None


def _master_port(environ: Mapping[str, str], default: int | None = None) -> int:
    port = _integer(environ, "MASTER_PORT", default)
    if not 0 <= port < 2**16:
        raise UserError(f"the variable MASTER_PORT is {port}; give a free port below 65536")
    return port


def _first_host(node_list: str) -> str:
    """Return the first host in a list such as `rack[1-2]-gpu[07-09,12],spare`."""
    with_first_of_each_range = re.sub(r"\[(\w+)[^]]*\]", r"\1", node_list)
    host = with_first_of_each_range.split(",")[0]
    if not host:
        raise UserError("srun did not set SLURM_STEP_NODELIST; set MASTER_ADDR to rank 0's node")
    return host


def _tasks_on_this_node(environ: Mapping[str, str]) -> int:
    """Return this node's entry in a list such as `8(x3),4`, which stands for 8, 8, 8, 4."""
    compressed = environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    tasks_by_node = []
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed):
        tasks_by_node += [int(tasks)] * int(repeats or 1)
    node = _integer(environ, "SLURM_NODEID", default=0)
    return tasks_by_node[node] if node < len(tasks_by_node) else 1
