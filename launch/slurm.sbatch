#!/bin/bash
# Train on a Slurm cluster, saving and requeueing at each time limit or preemption. From the checkout:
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
# Slurm signals this script only once it has cancelled or requeued the job itself. The tasks still need time to save.
trap 'ended=1' TERM

# A task that has saved must not end those still saving, but none may wait long for one that has gone.
srun --kill-on-bad-exit=0 --wait=30 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    "${PYTHON:-.venv/bin/python}" -m alexnet_jax train "$@" &
run=$!
while kill -0 $run 2> /dev/null; do
    wait $run # a signal cuts it short
done
wait $run
status=$?

# 143 means that the tasks got SIGTERM, as they do when a preemption's grace time begins.
if [[ -z $ended ]] && ((status == 143 || (out_of_time && status != 0))); then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
