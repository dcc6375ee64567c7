# The gateways, their policy, and the service that finds every replica. docs/deploying.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: jaxserve-policy
data:
  policy.yaml: |
    tiers:
      standard: {requests_per_minute: 600, tokens_per_minute: 1000000, concurrency: 64}
    tenants: {}  # NAME: {tier: standard, keys: [the hash from `jaxserve key`]}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a gateway asks each replica itself, and so sees one become ready at once
  selector: {jaxserve/role: replica}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxserve-gateway
spec:
  selector:
    matchLabels: {app: jaxserve-gateway}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: jaxserve-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: jaxserve-gateway}
      containers:
        - name: gateway
          image: jaxserve
          args:
            - gateway
            - --host=0.0.0.0
            - --replica=dns:///jaxserve-replicas:50051
            - --replica-api-key=$(REPLICA_KEY)
            - --redis=$(REDIS_URL)
            - --policy=/etc/jaxserve/policy.yaml
            - --usage-log=-
            - --data-dir-gb=0  # for batches, give all gateways one --data-dir instead
            - --grace-period=120
            - --log-format=json
          env:
            - {name: REPLICA_KEY, valueFrom: {secretKeyRef: {name: jaxserve, key: replica-key}}}
            - {name: REDIS_URL, valueFrom: {secretKeyRef: {name: jaxserve, key: redis-url}}}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          readinessProbe: {httpGet: {path: /health/ready, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /health/live, port: http}, timeoutSeconds: 5}
          lifecycle:
            preStop: {exec: {command: [sleep, "10"]}}  # until the load balancer has let go of it
          volumeMounts:
            - {name: policy, mountPath: /etc/jaxserve}  # a folder, since a subPath would not be updated
      volumes:
        - {name: policy, configMap: {name: jaxserve-policy}}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector: {app: jaxserve-gateway}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: jaxserve-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: jaxserve-gateway}
  minReplicas: 3
  maxReplicas: 30
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxserve-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: jaxserve-gateway}
