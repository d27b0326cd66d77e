"""Reading a process's place in the job from its launcher's variables."""

import pytest

from megasel.config.launch import Launch, detect_launch, refuse_srun_shell
from megasel.errors import UserError

TORCHRUN = {
    "RANK": "5",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "first",
    "MASTER_PORT": "29500",
}
BATCH_SCRIPT = {"SLURM_JOB_ID": "123456", "SLURM_PROCID": "0", "SLURM_NTASKS": "28"}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NUM_TASKS": "28",
    "SLURM_STEP_NODELIST": "gpu[07-09,12]",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4",
    "SLURM_PROCID": "25",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "3",
}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        BATCH_SCRIPT,
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},
        SRUN | {"SLURM_STEP_ID": "-6"},
    ],
    ids=["bare", "batch-script", "one-task", "salloc-shell", "salloc-shell-signed"],
)
def test_a_lone_process(environment):
    assert detect_launch(environment) == Launch()


def test_torchrun_wins_over_the_srun_that_started_it():
    assert detect_launch(TORCHRUN) == detect_launch(SRUN | TORCHRUN) == Launch(5, 8, 1, 4, "env://")


def test_an_srun_task_is_a_rank():
    assert detect_launch(SRUN) == Launch(25, 28, 1, 4, "tcp://gpu07:23458")
    assert detect_launch(SRUN | {"SLURM_NODEID": "2"}).local_world_size == 8


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({"SLURM_STEP_NODELIST": "rack[1-2]-gpu[07-09,12],spare"}, "rack1-gpu07:23458"),
        ({"SLURM_STEP_NODELIST": "spare,gpu[1,2]"}, "spare:23458"),
        ({"MASTER_ADDR": "head", "MASTER_PORT": "6000"}, "head:6000"),
        ({"MASTER_ADDR": "::1"}, "[::1]:23458"),
    ],
)
def test_the_rendezvous_of_srun_tasks(variables, address):
    assert detect_launch(SRUN | variables).rendezvous == f"tcp://{address}"


def test_only_the_shell_of_srun_pty_is_refused():
    shell = SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "bash"}
    shell |= {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": "100"}
    with pytest.raises(UserError, match="only one of its 28 tasks would train"):
        refuse_srun_shell(shell, detect_launch(shell), pid=101)
    others = {
        "torchrun in that shell": TORCHRUN | {"RANK": "0"},
        "srun in that shell": {"SLURM_STEP_ID": "1"},
        "sbatch in that shell": {"SLURM_JOB_NAME": "megasel"},
        "the trainer is the task": {"SLURM_TASK_PID": "101"},
        "a shell with one task": {"SLURM_STEP_NUM_TASKS": "1"},
    }
    for change in others.values():
        refuse_srun_shell(shell | change, detect_launch(shell | change), pid=101)


def test_restarts_and_requeues_are_noticed():
    assert not detect_launch(TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "0"}).is_restart
    assert detect_launch(TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "1"}).is_restart
    for environment in (BATCH_SCRIPT, SRUN, TORCHRUN):
        assert detect_launch(environment | {"SLURM_RESTART_COUNT": "2"}).is_restart


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not"),
        (TORCHRUN | {"RANK": "first"}, "RANK is first"),
        (TORCHRUN | {"RANK": "8"}, "RANK is 8"),
        (TORCHRUN | {"WORLD_SIZE": "0"}, "WORLD_SIZE is 0"),
        (TORCHRUN | {"MASTER_PORT": "http"}, "MASTER_PORT is http"),
        (SRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        (SRUN | {"SLURM_STEP_NODELIST": ""}, "set MASTER_ADDR"),
    ],
)
def test_a_wrong_variable_is_named(environment, named):
    with pytest.raises(UserError, match=named):
        detect_launch(environment)
