apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: churn
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    model:
      runtime: tensorgate
      modelFormat:
        name: onnx
      protocolVersion: v2
      storageUri: pvc://models/churn
      # These follow the runtime's arguments, and so win over them.
      args: [--timeout-s=10]
      # For gRPC in place of HTTP:
      # ports: [{name: h2c, containerPort: 8081, protocol: TCP}]
