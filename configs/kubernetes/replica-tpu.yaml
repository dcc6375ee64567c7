# Replicas on four TPU v5e chips each, on GKE.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxserve-tpu
spec:
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: jaxserve-tpu}
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # a surge would need spare accelerators
  template:
    metadata:
      labels: {app: jaxserve-tpu, jaxserve/role: replica}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 2x2
      containers:
        - name: engine
          image: jaxserve:tpu
          args:
            - serve
            - meta-llama/Llama-3.1-8B-Instruct
            - --mesh=tensor=4
            - --max-num-seqs=128
            - --host=0.0.0.0
            - --api-key=$(REPLICA_KEY)
            - --grace-period=20  # what runs after that goes on elsewhere, with the same tokens
            - --log-format=json
          env:
            - {name: REPLICA_KEY, valueFrom: {secretKeyRef: {name: jaxserve, key: replica-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: jaxserve, key: hf-token, optional: true}}}
          resources:
            limits: {google.com/tpu: 4, memory: 128Gi}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          readinessProbe: {httpGet: {path: /health/ready, port: http}, periodSeconds: 2}
          startupProbe: {httpGet: {path: /health/live, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health/live, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          volumeMounts:
            - {name: cache, mountPath: /home/jaxserve/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}  # weights and compiled programs; a lasting volume makes new pods start sooner
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxserve-tpu
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: jaxserve-tpu}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: jaxserve-tpu
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: jaxserve-tpu}
  minReplicaCount: 2
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus  # waiting requests per replica
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(vllm:num_requests_waiting{app="jaxserve-tpu"})
        threshold: "4"
    - type: prometheus  # an empty queue alone would remove replicas that are busy
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(vllm:num_requests_running{app="jaxserve-tpu"})
        threshold: "96"
