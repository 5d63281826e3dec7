#!/bin/bash
# Start the job in kubernetes.yaml with a new certificate. Arguments, such as --namespace, go to kubectl.
set -euo pipefail

existing_job=$(kubectl get daskjob daskmeans --ignore-not-found --output name "$@")
if [[ -n $existing_job ]]; then
    echo "$existing_job exists and may be using its certificate. Delete it first." >&2
    exit 1
fi

# The key never reaches this machine's disk.
credentials=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365 \
    -subj /CN=daskmeans -keyout /dev/stdout)
kubectl delete secret daskmeans-tls --ignore-not-found "$@"
printf '%s\n' "$credentials" | kubectl create secret generic daskmeans-tls --from-file=tls.pem=/dev/stdin "$@"
kubectl apply --filename "$(dirname "$0")/kubernetes.yaml" "$@"
