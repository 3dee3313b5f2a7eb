#!/bin/bash
# The body of every job: run.sh TRAINER [ARGUMENT...] trains on all of the job's nodes and GPUs, and
# requeues the job if it was interrupted. It reads:
#
#   FG_DIST_ENGINE      ddp (the default), zero1 or zero2
#   FG_DIST_PROCESSES   ranks per node; by default one for each GPU, or one without GPUs
set -euo pipefail

# Make srun export this environment and use the whole allocation, regardless of inherited variables.
export SLURM_EXPORT_ENV=ALL
unset SLURM_TIME_FORMAT SLURM_CLUSTERS SLURM_LABELIO SLURM_HINT SLURM_DISTRIBUTION SLURM_EXACT \
    SLURM_EXCLUSIVE "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}" "${!SLURM_STD@}" "${!SRUN_@}" "${!SCONTROL_@}"
# Under --export=NONE no environment is active, and the one from `make install` is used.
launch=$(cd -- "$(dirname -- "$0")/.." >/dev/null && pwd)
export PATH=$PATH:$launch/../.venv/bin
if ! command -v accelerate-launch >/dev/null; then
    echo "error: accelerate-launch was not found; activate fg-dist's environment in the sbatch file" >&2
    exit 2
fi

config=$launch/engines/${FG_DIST_ENGINE:-ddp}.yaml
ranks_per_node=${FG_DIST_PROCESSES:-${SLURM_GPUS_ON_NODE:-1}}

# Rank 0 runs on this node. It stops the run when this file appears, and writes the saved step into it.
scratch=$(mktemp -d)
export FG_DIST_STOP_FILE=$scratch/stop
trap 'rm -r "$scratch"' EXIT
trap 'touch "$FG_DIST_STOP_FILE"' TERM USR1 USR2
# The timeout, in seconds, for the ranks to save after their launcher receives TERM.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}

# A new port for each attempt, so that it collides with neither a previous one nor another job on this node.
port=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')

# Some clusters signal the script's children too, and on TERM srun kills every rank immediately.
run_detached() {
    trap '' TERM USR1 USR2
    return "$(setsid --fork bash -c '"$@" >&2; echo $?' bash "$@")"
}
# USR1 or USR2 would terminate the launcher. Its node's index is only known inside the task.
task='trap "" USR1 USR2; exec accelerate-launch --machine_rank "$SLURM_NODEID" "$@"'
run_detached srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit \
    ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} bash -c "$task" bash \
    --quiet --config_file "$config" --main_process_ip "$(hostname)" --main_process_port "$port" \
    --num_machines "$SLURM_JOB_NUM_NODES" --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done # A trapped signal ends a wait early.
wait "$step" && status=0 || status=$?

if [[ $status == 0 && ! -s $FG_DIST_STOP_FILE ]]; then
    exit 0
fi
# The last task's job id is also the array's, so a task is identified by its index. But a job that was
# submitted from another job's task has inherited that task's variables.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
[[ $(scontrol show job "$job" 2>/dev/null) == "JobId=$SLURM_JOB_ID "* ]] || job=$SLURM_JOB_ID
# scancel sends TERM too, and leaves the job in none of these states.
state=$(scontrol show job "$job")
if [[ $state == *" JobState=RUNNING "* && -e $FG_DIST_STOP_FILE ]] ||
    [[ $state == *" Reason=TimeLimit "* || $state == *" PreemptTime="[0-9]* ]]; then
    echo "Requeueing job $job" >&2
    scontrol requeue "$job"
fi
exit $((status ? status : 75))
