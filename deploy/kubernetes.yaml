# One fit on a temporary cluster, for the Dask Kubernetes operator. Edit the image, the URLs and the sizes, then run
# deploy/kubernetes.sh, which generates the job's certificate and applies this file.

# Every connection to Dask needs that certificate. The policy also hides the ports from other pods.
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
      securityContext: &security-context {fsGroup: 1000}
      volumes: &volumes
        - name: credentials
          secret: {secretName: daskmeans-tls, defaultMode: 288} # 0440
      containers:
        - name: job
          image: &image registry.example.com/daskmeans:0.2.0
          args:
            - daskmeans
            - fit
            - s3://lake/points.zarr
            - --n-clusters=64
            - --model=s3://lake/model.npz
            - --labels=s3://lake/labels.zarr
            - --checkpoint=s3://lake/checkpoint.npz
            - --overwrite # A resumed job may already have saved the model.
            - --scheduler=tls://daskmeans-scheduler:8786 # the service that the operator creates
            - --connect-timeout=600
          volumeMounts: &volume-mounts
            - {name: credentials, mountPath: /credentials, readOnly: true}
          env: &environment
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /credentials/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /credentials/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /credentials/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /credentials/tls.pem}
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: "['distributed.http.health']"}
            - {name: DASK_DISTRIBUTED__WORKER__HTTP__ROUTES, value: "[]"}
          envFrom: &storage-credentials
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
          securityContext: *security-context
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args:
                - dask
                - scheduler
                - --protocol=tls
                - --host=0.0.0.0
                - --port=8786
                - --preload=daskmeans.cli.tls
                - --no-dashboard
                - --dashboard-address=0.0.0.0:8787 # for the readiness probe
              volumeMounts: *volume-mounts
              env: *environment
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
          securityContext: *security-context
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - tls://daskmeans-scheduler:8786
                - --preload=daskmeans.cli.tls
                - --preload-nanny=daskmeans.cli.tls
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=2
                - --memory-limit=3584MiB # The rest of the container's limit is for the nanny process.
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              volumeMounts: *volume-mounts
              env: *environment
              envFrom: *storage-credentials
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
