# Replicas on two hosts each, as a LeaderWorkerSet. Only a group's leader has ports, and a group restarts as one.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: jaxserve-multi-host
spec:
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app: jaxserve-multi-host, jaxserve/role: replica}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 40
        securityContext: {runAsNonRoot: true, fsGroup: 10001}
        containers:
          - name: engine
            image: jaxserve:cuda
            args:
              - serve
              - meta-llama/Llama-3.1-405B-Instruct
              - --mesh=tensor=8,pipeline=2
              - --max-num-seqs=128
              - --nnodes=2
              - --node-rank=0
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --host=0.0.0.0
              - --api-key=$(REPLICA_KEY)
              - --grace-period=20  # what runs after that goes on elsewhere, with the same tokens
              - --log-format=json
            env:
              - {name: REPLICA_KEY, valueFrom: {secretKeyRef: {name: jaxserve, key: replica-key}}}
              - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: jaxserve, key: hf-token, optional: true}}}
            resources:
              limits: {nvidia.com/gpu: 8, memory: 512Gi}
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
    workerTemplate:
      metadata:
        labels: {app: jaxserve-multi-host-worker}
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 40
        securityContext: {runAsNonRoot: true, fsGroup: 10001}
        containers:
          - name: engine
            image: jaxserve:cuda
            args:
              - serve
              - meta-llama/Llama-3.1-405B-Instruct
              - --mesh=tensor=8,pipeline=2
              - --max-num-seqs=128
              - --nnodes=2
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --host=0.0.0.0
              - --api-key=$(REPLICA_KEY)
              - --grace-period=20  # what runs after that goes on elsewhere, with the same tokens
              - --log-format=json
            env:
              - {name: REPLICA_KEY, valueFrom: {secretKeyRef: {name: jaxserve, key: replica-key}}}
              - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: jaxserve, key: hf-token, optional: true}}}
            resources:
              limits: {nvidia.com/gpu: 8, memory: 512Gi}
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
  name: jaxserve-multi-host
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: jaxserve-multi-host}  # workers too
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: jaxserve-multi-host
spec:
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: jaxserve-multi-host}
  minReplicaCount: 2
  maxReplicaCount: 4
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
        query: sum(vllm:num_requests_waiting{app="jaxserve-multi-host"})
        threshold: "4"
    - type: prometheus  # an empty queue alone would remove replicas that are busy
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(vllm:num_requests_running{app="jaxserve-multi-host"})
        threshold: "96"
