#!/bin/bash
# Train on SLURM: save before the time limit, requeue, and resume. See docs/cluster.md.
#
#   sbatch --account A --partition P --nodes 4 --gpus-per-node 8 --exclusive --mem=0 \
#       --time 4:00:00 scripts/pretrain.sbatch configs/gpt3-1.3b.toml --save DIR --load DIR [FLAGS]
#
# --mem=0 asks for all of a node's memory. It is not among the directives below, because sbatch
# would then refuse --mem-per-cpu and --mem-per-gpu.
#
# Each node gets one torchrun, with a rank per GPU. With more tasks than nodes
# (--ntasks-per-node 8), each task is a rank and there is no torchrun.
#
# The script reads these environment variables:
#
#   PYTHON          The interpreter, or a command line that starts one. Default: python.
#   SRUN_ARGS       More options for srun. Default: none.
#   RANKS_PER_NODE  The ranks of each torchrun. Default: the node's number of GPUs, or 1.
#   MAX_RESTARTS    How often torchrun restarts the job after a rank dies. Default: 0.
#   MASTER_ADDR     The host on which the ranks meet. Default: the first node.
#   MASTER_PORT     The port on which they meet. Default: one that follows from the job id.
#
# The script and the trainer talk through two files in a folder of the job's own. The script
# creates `exit` when the time limit is near, and the trainer then saves and exits. The trainer
# creates `requeue` if it has saved a run that is unfinished.
#
# To run the ranks in a container, use one of these:
#
#   PYTHON="apptainer exec --nv image.sif python" sbatch ...
#   SRUN_ARGS="--container-image=image.sqsh --container-mounts=/data:/data" sbatch ...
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
if ! command -v srun >/dev/null; then
    echo "$0 finds no srun. If sbatch has started it in a container, give the --container" \
        "options in SRUN_ARGS instead, so that only the ranks run there" >&2
    exit 2
fi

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

# Sets the array `python`. PYTHON is a program, whose path may have spaces, or else a command line.
find_python() {
    if command -v -- "$PYTHON" >/dev/null; then
        python=("$PYTHON")
    else
        eval "python=($PYTHON)" || exit 2
    fi
}

# Copies the variables that the ranks need to names with Apptainer's prefix, since its --cleanenv
# lets no others through. A prefixed value that the user has set stays as it is.
pass_variables_to_apptainer() {
    local name passed
    for name in SLURM_{JOB_ID,RESTART_COUNT,PROCID,LOCALID,NODEID} \
        SLURM_STEP_{ID,NUM_TASKS,NODELIST,TASKS_PER_NODE} MASTER_{ADDR,PORT} OMP_NUM_THREADS \
        {CUDA,ROCR}_VISIBLE_DEVICES CUDA_DEVICE_ORDER PYTORCH_{,CUDA_}ALLOC_CONF \
        {TORCHINDUCTOR,TRITON}_CACHE_DIR XDG_CACHE_HOME \
        "${!NCCL_@}" "${!GLOO_@}" "${!TORCH_@}" "${!HF_@}" "${!WANDB_@}"; do
        passed=APPTAINERENV_$name
        if [[ -v $name && ! -v $passed && ! -v SINGULARITYENV_$name ]]; then
            export "APPTAINERENV_$name=${!name}" "SINGULARITYENV_$name=${!name}"
        fi
    done
}

# Ends the task unless the ranks can see the job's folder. Without it they would never hear of the
# time limit, and would lose their work.
check_job_folder() {
    local probe='import os, sys; sys.exit(0 if os.path.isdir(sys.argv[1]) else 3)'
    if [[ -d $MEGASEL_JOB_FOLDER ]]; then
        # If PYTHON is a command line, it may start a container, which has folders of its own. The
        # first task of each node then looks from inside too.
        if [[ ${#python[@]} -eq 1 || ${SLURM_LOCALID:-0} -gt 0 ]]; then return; fi
        "${python[@]}" -c "$probe" "$MEGASEL_JOB_FOLDER"
        local status=$?
        if [[ $status -eq 0 ]]; then return; fi
        if [[ $status -ne 3 ]]; then exit "$status"; fi
    fi
    echo "the ranks on $HOSTNAME cannot see ${MEGASEL_JOB_FOLDER%/*}; submit from a folder that" \
        "the nodes share, and mount it at the same path in a container" >&2
    exit 2
}

# Runs Python with these arguments, as the body of one srun task.
run_python() {
    local python
    # A container can take minutes to start, and the time limit's signal must not end the task.
    trap 'touch "$MEGASEL_JOB_FOLDER/exit"' USR1
    find_python
    pass_variables_to_apptainer
    check_job_folder
    supervise "${python[@]}" "$@"
}

# The task of a whole node: torchrun, which starts the node's ranks.
torchrun_task() {
    # The first node's torchrun holds a socket for every rank of the job.
    ulimit -Sn hard
    # torchrun expands ${local_rank} and $$ in the trainer's arguments, so double every $. Without
    # the --, it would take a flag such as --log for an abbreviation of its own.
    run_python -m torch.distributed.run \
        --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
        --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
        --max-restarts="${MAX_RESTARTS:-0}" -m -- megasel.pretrain "${@//\$/\$\$}"
}

# The task of a single rank.
rank_task() {
    # pyxis sets only some of torchrun's variables for PyTorch images. Without them, the trainer
    # reads SLURM's own, which are complete.
    unset RANK WORLD_SIZE LOCAL_RANK
    run_python -m megasel.pretrain "$@"
}

# Adds SRUN_ARGS to the array `srun`. For a pyxis container, it also mounts the working folder and
# starts the tasks there, since pyxis does neither by itself.
add_srun_args() {
    local word
    local mounts=
    local is_container=
    local has_workdir=
    local has_mode=
    eval "set -- ${SRUN_ARGS-}" || exit 2
    while [[ $# -gt 0 ]]; do
        word=$1
        shift
        case ${word%%=*} in
        --container-image | --container-name) is_container=1 ;;
        --container-workdir) has_workdir=1 ;;
        --container-writable | --container-readonly) has_mode=1 ;;
        --container-mounts)
            # All mounts go into one option, since SLURM hands a plugin only its last value.
            if [[ $word != *=* ]]; then
                word+="=${1-}"
                shift
            fi
            mounts+=${mounts:+,}${word#*=}
            continue
            ;;
        esac
        srun+=("$word")
    done
    # pyxis cannot mount a path with one of these characters, but the user may mount its parent.
    if [[ -n $is_container && $PWD != *[[:space:],:\"\\\$\`]* ]]; then
        mounts=$PWD:$PWD${mounts:+,}$mounts
    fi
    if [[ -n $mounts ]]; then srun+=(--container-mounts="$mounts"); fi
    if [[ -n $is_container && -z $has_workdir ]]; then srun+=(--container-workdir="$PWD"); fi
    # In a writable image, a --save folder that is not mounted would accept checkpoints, and they
    # would vanish with the job.
    if [[ -n $is_container && -z $has_mode ]]; then srun+=(--container-readonly); fi
}

# Prints the address of the job's first node, whose name in SLURM need not be a host name.
first_node_address() {
    local node
    node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    scontrol show node "$node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

export PYTHON=${PYTHON:-python}
export MASTER_ADDR=${MASTER_ADDR:-$(first_node_address)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# torchrun leaves its ranks this many seconds to save after SIGTERM. torch 2.11 always leaves 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}
# The job's folder is in the working folder, which the nodes share. A killed attempt may have left
# one behind.
export MEGASEL_JOB_FOLDER=$PWD/.megasel-job-$SLURM_JOB_ID
rm -rf "$MEGASEL_JOB_FOLDER"
mkdir "$MEGASEL_JOB_FOLDER" || exit 2
trap 'rm -rf "$MEGASEL_JOB_FOLDER"' EXIT

srun=(srun --kill-on-bad-exit=1 --export=ALL)
# Since SLURM 22.05, srun does not inherit --cpus-per-task from sbatch.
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
add_srun_args

echo "job $SLURM_JOB_ID, attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST"
# `supervise` sets this when SIGTERM arrives.
terminated=
# The tasks get their functions as text, since a node or a container may not see this file.
functions=$(declare -f supervise find_python pass_variables_to_apptainer check_job_folder \
    run_python "$task")
supervise "${srun[@]}" bash -c "$functions; $task \"\$@\"" megasel \
    --exit-signal-handler --exit-on-file "$MEGASEL_JOB_FOLDER/exit" \
    --requeue-file "$MEGASEL_JOB_FOLDER/requeue" "$@"
status=$?

# Only the file tells whether to requeue. After SIGTERM, torchrun fails even if its ranks saved.
if [[ ! -e $MEGASEL_JOB_FOLDER/requeue ]]; then
    exit "$status"
fi
# A job that was cancelled stays cancelled, and one that SLURM is pre-empting is SLURM's to requeue.
if [[ -z $terminated && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) != C* ]]; then
    echo "the run is saved and unfinished: requeueing job $SLURM_JOB_ID"
    rm -rf "$MEGASEL_JOB_FOLDER"
    scontrol requeue "$SLURM_JOB_ID"
fi
