# serve run deploy/ray-serve.yaml
http_options:
  host: 127.0.0.1 # Set api_keys_file below before you open this to a network.
  port: 8000

applications:
  - name: models
    route_prefix: /models
    import_path: tensorgate.ray:build
    args:
      repository: /srv/models
      timeout_s: 30
      ray_actor_options:
        num_cpus: 2
      autoscaling_config:
        min_replicas: 1
        max_replicas: 8
        target_ongoing_requests: 32 # Ray's default of 2 adds replicas before a batch can form.
