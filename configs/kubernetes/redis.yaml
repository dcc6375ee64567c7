# One Redis for the gateways. A managed one with a standby does better: while this restarts, limits are local.
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-redis
spec:
  selector: {app: jaxserve-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jaxserve-redis
spec:
  serviceName: jaxserve-redis
  selector:
    matchLabels: {app: jaxserve-redis}
  template:
    metadata:
      labels: {app: jaxserve-redis}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7
          args: [--requirepass, $(PASSWORD), --appendonly, "yes", --maxmemory, 2gb, --maxmemory-policy, noeviction]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: jaxserve, key: redis-password}}}
          resources:
            requests: {cpu: "1", memory: 4Gi}
          readinessProbe: {tcpSocket: {port: 6379}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
