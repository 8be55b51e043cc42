apiVersion: apps/v1
kind: Deployment
metadata:
  name: mvt-console
spec:
  replicas: 1  # it stores nothing, and no visitor waits for it
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: mvt-console }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mvt-console }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: console
          image: mvt-stream
          args: [console, --host, 0.0.0.0, --port, "8090"]
          envFrom:
            - configMapRef: { name: mvt-settings }
          env:
            - name: MVT_CONSOLE_KEY
              valueFrom:
                secretKeyRef: { name: mvt-console-key, key: key }
            - { name: MVT_WORKER_URL, value: "http://mvt-worker:8080" }
          resources:  # most of it is for analysis, which grows with the trials
            requests: { cpu: 250m, memory: 768Mi }
            limits: { memory: 4Gi }
          ports:
            - { name: http, containerPort: 8090 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:  # it stays ready without Kafka, so that its pages can say so
            httpGet: { path: /healthz, port: http }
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
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
        - name: kafka
          secret: { secretName: mvt-kafka, optional: true }
---
apiVersion: v1
kind: Service
metadata:
  name: mvt-console
spec:
  selector: { app.kubernetes.io/name: mvt-console }
  ports:
    - { name: http, port: 8090, targetPort: http }
