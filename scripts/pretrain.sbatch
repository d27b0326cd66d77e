#!/bin/bash
# Train on SLURM: save before the time limit, requeue, and resume. See docs/cluster.md.
#
#   sbatch --account A --partition P --nodes 4 --gpus-per-node 8 --exclusive --mem=0 \
#       --time 4:00:00 scripts/pretrain.sbatch configs/gpt3-1.3b.toml --save DIR --load DIR [FLAGS]
#
# --mem=0 asks for all of a node's memory. It is no directive here, because sbatch would then
# refuse --mem-per-cpu and --mem-per-gpu.
#
# Each node gets one torchrun, with a rank per GPU. With more tasks than nodes
# (--ntasks-per-node 8), each task is a rank and there is no torchrun.
#
# From the environment: PYTHON (default: python), RANKS_PER_NODE (its GPUs, or 1),
# MAX_RESTARTS (0), MASTER_ADDR (the first node) and MASTER_PORT (from the job id).
#
#SBATCH --job-name=megasel
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ -z ${SLURM_JOB_ID-} ]]; then
    echo "usage: sbatch [SBATCH OPTIONS] $0 [CONFIG.toml] [FLAGS]" >&2
    exit 2
fi
if [[ $# -gt 0 && $1 != --* ]]; then
    set -- --config "$@"
fi
for word in "$@"; do
    if [[ ${word%%=*} =~ ^--(exit-on-file|requeue-file)$ ]]; then
        echo "$0 needs ${word%%=*} for itself; drop it, and stop the job with scancel" >&2
        exit 2
    fi
done

# Runs a command to its end, and turns SIGUSR1 into the file on which the trainer saves and
# exits. The signal itself would kill torchrun, and any rank that is still starting.
supervise() {
    trap 'touch "$MEGASEL_JOB_FOLDER/exit"' USR1
    trap 'terminated=1' TERM
    (trap '' USR1 && exec "$@") &
    local child=$!
    # A trap interrupts `wait`.
    while kill -0 "$child" 2>/dev/null; do wait "$child"; done
    wait "$child"
}

torchrun_task() {
    # The first node's torchrun holds a socket for every rank of the job.
    ulimit -Sn hard
    # torchrun expands ${local_rank} and $$ in the trainer's arguments, so double every $.
    supervise "$PYTHON" -m torch.distributed.run \
        --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
        --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
        --max-restarts="${MAX_RESTARTS:-0}" -m megasel.pretrain "${@//\$/\$\$}"
}

rank_task() {
    supervise "$PYTHON" -m megasel.pretrain "$@"
}

# A node's name need not be a host name, so ask for its address.
first_node_address() {
    local node
    node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    scontrol show node "$node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

export PYTHON=${PYTHON:-python}
export MASTER_ADDR=${MASTER_ADDR:-$(first_node_address)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Seconds that torchrun leaves its ranks for saving after SIGTERM. That of torch 2.11 leaves 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}
# In the working folder, which the nodes share. A killed attempt may have left its own behind.
export MEGASEL_JOB_FOLDER=$PWD/.megasel-job-$SLURM_JOB_ID
rm -rf "$MEGASEL_JOB_FOLDER"
mkdir "$MEGASEL_JOB_FOLDER" || exit 2
trap 'rm -rf "$MEGASEL_JOB_FOLDER"' EXIT

srun=(srun --kill-on-bad-exit=1 --export=ALL)
# Since SLURM 22.05, srun does not inherit this.
if [[ -n ${SLURM_CPUS_PER_TASK-} ]]; then
    srun+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
fi
if [[ ${SLURM_NTASKS:-0} -gt $SLURM_JOB_NUM_NODES ]]; then
    task=rank_task
    # Each task would otherwise start a thread for every core of its node.
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
else
    task=torchrun_task
    srun+=(--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none)
fi

echo "job $SLURM_JOB_ID, attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST"
terminated=
supervise "${srun[@]}" bash -c "$(declare -f supervise "$task"); $task \"\$@\"" megasel \
    --exit-signal-handler --exit-on-file "$MEGASEL_JOB_FOLDER/exit" \
    --requeue-file "$MEGASEL_JOB_FOLDER/requeue" "$@"
status=$?

# The status cannot tell: after SIGTERM torchrun fails even if its ranks saved.
if [[ ! -e $MEGASEL_JOB_FOLDER/requeue ]]; then
    exit "$status"
fi
# A job that was cancelled stays cancelled, and one that SLURM is pre-empting is SLURM's to requeue.
if [[ -z $terminated && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) != C* ]]; then
    echo "the run is saved and unfinished: requeueing job $SLURM_JOB_ID"
    rm -rf "$MEGASEL_JOB_FOLDER"
    scontrol requeue "$SLURM_JOB_ID"
fi
