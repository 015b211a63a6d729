#!/bin/bash
# Train on a Slurm cluster, saving and requeueing before each time limit. From the checkout:
#
#   sbatch launch/slurm.sbatch --config imagenet_8gpu --data /data/imagenet --out /shared/runs/alexnet
#
# It asks for one task on each node. For one on each GPU: sbatch --ntasks-per-node=4 --cpus-per-task=8 ...
# Every node must see --out, and should see --pack-dir so that the data is packed once.
#
#SBATCH --job-name=alexnet
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# scancel passes a signal to the tasks and not to this script. srun, signalled itself, would kill them unsaved.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Without --kill-on-bad-exit: a task that has saved must not end those still saving. If one dies, JAX ends the rest.
srun --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    "${PYTHON:-.venv/bin/python}" -m alexnet_jax train "$@" &
run=$!
wait $run
status=$?
if [[ -n $out_of_time ]]; then
    wait $run  # the signal cut the first wait short
    status=$?
    if ((status != 0)); then
        exec scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
