operator:
  image:
    # Build this from operator/Dockerfile, and push it to a registry that the cluster can reach.
    repository: quantcal-operator
    # The default is the chart's appVersion.
    tag: ""
    pullPolicy: IfNotPresent
  imagePullSecrets: []
  # The log format is json or text.
  logFormat: json
  resources:
    requests:
      cpu: 100m
      memory: 192Mi
    limits:
      memory: 512Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  # Build this from worker/Dockerfile. Jobs use it unless they name an image in spec.pods.
  image:
    repository: quantcal-worker
    tag: ""

# The namespaces to serve, which must exist. The operator then has rights in these alone, and a
# CalibrationJob cannot be created in any other. Empty means every namespace.
namespaces: []

# The images that a job may name in spec.pods, as shell-style patterns over the whole reference,
# such as "registry.example.com/ml/*". worker.image is always allowed. Empty means any image.
allowedImages: []

# Let a job set model.trustRemoteCode or verification.trustTaskCode, which run the model's or a
# task's own Python with the job's credentials.
allowRemoteCode: false

# Let a job set pods.rdma, which runs its Ray workers as root with IPC_LOCK.
allowRdma: false

metrics:
  # This needs the Prometheus operator's CRDs. The metrics Service exists either way.
  serviceMonitor:
    enabled: false
    interval: 30s
    # The labels by which your Prometheus selects ServiceMonitors.
    labels: {}

# Refuse to install where KubeRay is missing. Turn this off if KubeRay comes later.
requireKubeRay: true
