#!/bin/bash
# One fit in one Slurm allocation, with one Dask worker per task. The arguments go to `daskmeans fit`:
#   sbatch --ntasks=32 deploy/slurm.sh points.zarr -k 64 --labels labels.zarr --checkpoint checkpoint.npz --overwrite
# Submit it from a directory that all nodes share, with the Python environment activated.
#SBATCH --job-name=daskmeans
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

job_directory=$(mktemp -d "$PWD/.daskmeans-$SLURM_JOB_ID-XXXXXX") # Readable by its owner only.
# shellcheck disable=SC2317,SC2329 # The trap calls it.
stop_cluster() {
    jobs -pr | xargs -r kill || true
    wait
    rm -rf "$job_directory"
}
trap stop_cluster EXIT
report_cluster_exit() {
    echo "The scheduler or all workers have exited; see $log_file." >&2
    exit 1
}

# Other users can reach the ports of a compute node, so every connection needs this job's own certificate.
credentials=$job_directory/tls.pem
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365 -subj /CN=daskmeans \
    -keyout "$credentials" -out "$credentials"
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$credentials
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$credentials"
done
# The HTTP servers have no authentication, so they serve nothing.
export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES='[]' DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'

scheduler_file=$job_directory/scheduler.json
log_file=dask-$SLURM_JOB_ID.log
dask scheduler --protocol tls --host "${SCHEDULER_HOST:-$(hostname)}" --port 0 --scheduler-file "$scheduler_file" \
    --preload daskmeans.cli.tls --no-dashboard --dashboard-address 127.0.0.1:0 &>>"$log_file" &
until [[ -s $scheduler_file ]]; do
    kill -0 $! 2>/dev/null || report_cluster_exit
    sleep 0.2
done
address=$(python -c 'import json, sys; print(json.load(sys.stdin)["address"])' <"$scheduler_file")

# The scheduler and the client share the first node's allocation with its workers, which leave them a quarter.
if ((${SLURM_MEM_PER_NODE:-0})); then # sbatch --mem. The task counts have the form 4(x2),3.
    max_tasks_per_node=$(tr , '\n' <<<"$SLURM_TASKS_PER_NODE" | cut -d '(' -f 1 | sort -n | tail -n 1)
    memory_limit=$((SLURM_MEM_PER_NODE * 3 / 4 / max_tasks_per_node))MiB
elif ((${SLURM_MEM_PER_CPU:-0})); then
    memory_limit=$((SLURM_MEM_PER_CPU * SLURM_CPUS_PER_TASK * 3 / 4))MiB
else # sbatch --mem=0 allocates whole nodes, whose memory Dask divides by cores.
    memory_limit=auto
fi
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    dask worker "$address" --nthreads "$SLURM_CPUS_PER_TASK" --memory-limit "$memory_limit" --death-timeout 120 \
    --preload daskmeans.cli.tls --preload-nanny daskmeans.cli.tls \
    --no-dashboard --dashboard-address 127.0.0.1:0 &>>"$log_file" &

# Wait for the first process to end: without workers, the fit would hold the allocation until its time limit.
daskmeans fit "$@" --scheduler "$address" &
status=0
wait -n || status=$?
if kill -0 $! 2>/dev/null; then
    report_cluster_exit
fi
exit "$status"
