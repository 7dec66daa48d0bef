# An application with mongoroll as a native sidecar, for Kubernetes 1.29 or later. Put in your two
# images, and make the Secret first, from a file for each connection string:
#
#   kubectl create secret generic mongoroll --from-file=upstream --from-file=application
#
# upstream:     mongodb://mongoroll:PASSWORD@mongodb:27017/?replicaSet=rs0
# application:  mongodb://app:PASSWORD@127.0.0.1:27018/app
apiVersion: v1
kind: ConfigMap
metadata:
  name: mongoroll
data:
  proxy.toml: |
    # Only this pod can reach the proxy. The kubelet and Prometheus reach the metrics port.
    listen = "127.0.0.1:27018"
    metrics = "0.0.0.0:9218"

    [[collection]]
    namespace = "app.events"
    time_field = "ts"
    retention = "30d"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9218"
    spec:
      # The sidecar is stopped after the application, and may need 30 s of its own.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: mongoroll
          image: mongoroll:0.2.0
          restartPolicy: Always
          args: [serve, --log-format, json]
          env:
            - name: MONGOROLL_UPSTREAM
              valueFrom:
                secretKeyRef: {name: mongoroll, key: upstream}
          ports:
            - {name: mongoroll, containerPort: 9218}
          # The application starts once the proxy has read the catalog.
          startupProbe:
            httpGet: {path: /ready, port: mongoroll}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /ready, port: mongoroll}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: mongoroll}
            timeoutSeconds: 5
            failureThreshold: 6
          # One thread serves clients, so this CPU limit does not throttle it.
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: mongoroll, mountPath: /etc/mongoroll, readOnly: true}
      containers:
        - name: app
          image: app:1.0.0
          env:
            - name: MONGODB_URI
              valueFrom:
                secretKeyRef: {name: mongoroll, key: application}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: mongoroll
          configMap: {name: mongoroll}
