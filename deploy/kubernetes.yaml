# Set the image, and create the claim named "models". See docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorgate
spec:
  # No replica count: the autoscaler owns it, and one here would reset it at each apply.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: tensorgate
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # A Service named tensorgate-http would otherwise set TENSORGATE_HTTP_PORT to its own URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drain delay, 30 s for requests in flight, 10 s to unload, and some to spare.
      terminationGracePeriodSeconds: 60
      containers:
        - name: tensorgate
          image: tensorgate:0.1.0
          args:
            - serve
            - /models
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=8001
            - --drain-delay-s=10
            - --log-format=json
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          # Liveness answers while models load, so this waits only for Python to start.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            # The CPU limit also sizes the models' thread pools.
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "1", memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: tensorgate
spec:
  selector:
    app.kubernetes.io/name: tensorgate
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tensorgate
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tensorgate}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorgate
