# Set the image, built with the extras of the formats that you use. See docs/kubernetes.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: tensorgate
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v1, v2, grpc-v2]
  # Only our own format selects this runtime by itself, so that installing it moves no service
  # off another. For the rest, say "runtime: tensorgate". The files decide how a model is run.
  supportedModelFormats:
    - {name: tensorgate, autoSelect: true}
    - {name: onnx, version: "1"}
    - {name: tensorflow, version: "1"}
    - {name: tensorflow, version: "2"}
    - {name: sklearn, version: "1"}
    - {name: xgboost, version: "2"}
    - {name: xgboost, version: "3"}
    - {name: lightgbm, version: "4"}
    - {name: pytorch, version: "1"}
    - {name: pytorch, version: "2"}
    - {name: triton, version: "2"}
  containers:
    - name: kserve-container
      image: tensorgate:0.1.0
      args:
        - serve
        - /mnt/models
        - --model-name={{.Name}}
        - --host=0.0.0.0
        - --http-port=8080
        - --grpc-port=8081
        - --kserve-status
        - --log-format=json
        # A runtime cannot set the pod's grace period. These two and the 10 s that unloading may
        # take fit in the default of 30 s.
        - --drain-delay-s=5
        - --shutdown-timeout-s=14
      # KServe's default probe only connects to the port, which is open before the models load.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 30
        periodSeconds: 10
        timeoutSeconds: 10
      resources:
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
        - {name: scratch, mountPath: /tmp}
  volumes:
    - name: scratch
      emptyDir: {}
