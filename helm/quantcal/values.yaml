operator:
  image:
    # Built from operator/Dockerfile, and pushed to a registry that the cluster can reach.
    repository: quantcal-operator
    # By default, the chart's appVersion.
    tag: ""
    pullPolicy: IfNotPresent
  imagePullSecrets: []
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
  # Built from worker/Dockerfile. For jobs that name no image in spec.pods.
  image:
    repository: quantcal-worker
    tag: ""

# Refuse to install where KubeRay is missing. Turn this off if KubeRay comes later.
requireKubeRay: true
