apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: models
  namespace: flux-system
spec:
  url: https://git.example.com/ml/models.git
  ref:
    branch: main
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: qwen3-fp8
  namespace: flux-system
spec:
  sourceRef:
    kind: GitRepository
    name: models
  # A copy of examples/gitops/kustomize.
  path: ./qwen3-fp8
  targetNamespace: models
  interval: 10m
  # Deletes the last revision's job, and so frees its GPUs. Its results stay in storage.
  prune: true
  # Ready once the job has succeeded. Unlike healthChecks, this needs no name.
  wait: true
  # A little above the job's activeDeadlineSeconds, so that the job's verdict comes first.
  # A new commit waits for this check, unless the gate CancelHealthCheckOnNewRevision is on.
  timeout: 2h10m
