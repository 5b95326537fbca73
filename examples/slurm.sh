#!/bin/bash
# A master and its remote hosts as separate Slurm jobs, any of which may be pre-empted and come back anywhere.
# From a folder that every node can see, with simmaster on the PATH:
#
#   simmaster keygen keys
#   sbatch --job-name=pong --cpus-per-task=4 --gpus=1 slurm.sh train runs/pong --config atari.yaml
#   sbatch --job-name=pong --cpus-per-task=16 --array=1-4 slurm.sh simulate runs/pong --group-size 16
#
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

role=$1 run=$2
shift 2
# The name says which jobs belong to this run, so it cannot be the one that they all have by default.
if [ "$SLURM_JOB_NAME" = slurm.sh ]; then
  echo "slurm.sh: give sbatch a --job-name that only this run's jobs have." >&2
  exit 2
fi
# One task of an array has the array's own id, and that would name all of them.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

if [ "$role" = train ]; then
  simmaster train "$@" run.dir="$run" simulators.keys=keys 'simulators.listen=tcp://*:0' &
else
  simmaster simulate "$@" --connect "$run" --keys keys &
fi
child=$!

# The time limit is near: save, and queue again.
trap 'kill $child; wait $child; scontrol requeue "$job"; exit' USR1
# Pre-empted or cancelled: save. Slurm itself queues a pre-empted job again.
trap 'kill $child; wait $child; exit' TERM
wait $child
status=$?

# A run that has finished or failed needs its remote hosts no longer. One that a signal has ended may come back,
# and one that was refused (2) may be a second copy of a master that is running.
if [ "$role" = train ] && [ $status -le 1 ]; then
  squeue --me --noheader --name="$SLURM_JOB_NAME" --format=%F | grep -vx "$SLURM_JOB_ID" | sort -u | xargs -r scancel
fi
exit $status
