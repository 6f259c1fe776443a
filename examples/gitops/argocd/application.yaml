# Argo CD needs the health script first: see docs/kubernetes.md. To add it:
#   key=resource.customizations.health.quantcal.dev_CalibrationJob
#   kubectl create configmap argocd-cm --from-file=$key=helm/quantcal/files/argocd-health.lua \
#     --dry-run=client -o yaml |
#     kubectl patch configmap argocd-cm --namespace argocd --type merge --patch-file /dev/stdin
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: qwen3-fp8
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/ml/models.git
    targetRevision: main
    # A copy of examples/gitops/kustomize.
    path: qwen3-fp8
  destination:
    server: https://kubernetes.default.svc
    namespace: models
  syncPolicy:
    automated:
      # Deletes the last revision's job, and so frees its GPUs. Its results stay in storage.
      # Leave PruneLast off, or the old job keeps its GPUs until the new one has succeeded.
      prune: true
      selfHeal: true
