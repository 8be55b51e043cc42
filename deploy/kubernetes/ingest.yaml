apiVersion: apps/v1
kind: Deployment
metadata:
  name: mvt-ingest
spec:
  replicas: 2  # they share the sources' partitions
  strategy:
    type: Recreate  # instances with different rules may not run together; windows stay open meanwhile
  selector:
    matchLabels: { app.kubernetes.io/name: mvt-ingest }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mvt-ingest }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9109" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: mvt-ingest }
      containers:
        - name: ingest
          image: mvt-stream
          args: [ingest, /sources.toml, --metrics-host, 0.0.0.0, --metrics-port, "9109"]
          envFrom:
            - configMapRef: { name: mvt-settings }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          ports:
            - { name: http, containerPort: 9109 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: kafka, mountPath: /etc/kafka, readOnly: true }
            - { name: sources, mountPath: /sources.toml, subPath: sources.toml, readOnly: true }
      volumes:
        - name: sources
          configMap: { name: mvt-sources }
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
        - name: kafka
          secret: { secretName: mvt-kafka, optional: true }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mvt-ingest
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: mvt-ingest }
