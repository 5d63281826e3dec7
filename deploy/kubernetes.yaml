# One fit on a temporary cluster, for the Dask Kubernetes operator. Edit the image, the URLs and the sizes, then:
#   kubectl apply --filename deploy/kubernetes.yaml

# Dask runs any code that reaches its ports, so admit only this job's pods and the operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: daskmeans
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: daskmeans
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: daskmeans
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
          podSelector:
            matchLabels:
              app.kubernetes.io/name: dask-kubernetes-operator
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: daskmeans
spec:
  job:
    spec:
      restartPolicy: Never
      containers:
        - name: job
          image: &image registry.example.com/daskmeans:0.1.0
          # The operator sets DASK_SCHEDULER_ADDRESS in the job and the workers.
          args:
            - daskmeans
            - fit
            - s3://lake/points.zarr
            - --n-clusters=64
            - --model=s3://lake/model.npz
            - --labels=s3://lake/labels.zarr
            - --checkpoint=s3://lake/checkpoint.npz
            - --overwrite # A resumed job may already have saved the model.
            - --scheduler=$(DASK_SCHEDULER_ADDRESS)
            - --connect-timeout=600
          envFrom: &credentials
            - secretRef:
                name: daskmeans-storage
                optional: true
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
  cluster:
    spec:
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --host=0.0.0.0, --port=8786, "--dashboard-address=0.0.0.0:8787"]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: daskmeans
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
      worker:
        replicas: 4
        spec:
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=2
                - --memory-limit=3584MiB # The rest of the container's limit is for the nanny process.
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              envFrom: *credentials
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
