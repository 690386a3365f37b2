# Scales the Deployment of kubernetes.yaml on its queues, in place of that file's autoscaler.
# Set Prometheus's address, and the namespace in the query. See docs/kubernetes.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tensorgate
spec:
  scaleTargetRef:
    name: tensorgate
  # Never 0: the queues are in the pods, so with no pod nothing would ask for one.
  minReplicaCount: 2
  maxReplicaCount: 10
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-server.monitoring.svc
        # Requests waiting in all pods, averaged over a minute. Pods that report no queue give 0.
        query: |
          avg_over_time((
            sum(tensorgate_queue_depth{namespace="default", pod=~"tensorgate-.*"})
            or 0 * sum(tensorgate_workers{namespace="default", pod=~"tensorgate-.*"})
          )[1m:5s])
        # Waiting requests for each pod.
        threshold: "5"
        # If no pod is scraped, report an error. A 0 would let pods be removed under load.
        ignoreNullValues: "false"
    # Decoding, encoding and inline models keep a pod busy with no queue.
    - type: cpu
      metricType: Utilization
      metadata:
        value: "70"
