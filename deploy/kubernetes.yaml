# Two replicas on PostgreSQL. Push the image to your registry, set it below, and create the secret
# `batchnorm`, with `store` and `keys`, as docs/guides/deploying.md shows.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchnorm
spec:
  replicas: 2
  minReadySeconds: 5 # until every node routes to the new pod
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: batchnorm}
  template:
    metadata:
      labels: {app: batchnorm}
    spec:
      terminationGracePeriodSeconds: 45 # BN_SHUTDOWN_TIMEOUT, and time to save the traffic
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: batchnorm
          image: batchnorm-service:local
          env:
            - name: BN_STORE
              valueFrom:
                secretKeyRef: {name: batchnorm, key: store}
            - name: BN_API_KEYS
              valueFrom:
                secretKeyRef: {name: batchnorm, key: keys}
            - name: BN_DRAIN_SECONDS # until the endpoints have dropped this pod, and its callers have reconnected
              value: "10"
            - name: BN_SHUTDOWN_TIMEOUT
              value: "40"
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi} # the process, BN_MAX_INFLIGHT_BYTES and BN_MAX_CHANNELS
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a database outage would take every replica out, though all can still serve inference.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: batchnorm
spec:
  selector: {app: batchnorm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For Prometheus, which must scrape each replica itself. This name has the address of every pod, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: batchnorm-replicas
  labels: {app: batchnorm}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: batchnorm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchnorm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: batchnorm}
