# Hy3, a mixture of experts of about 550 GiB, in FP8 on 64 GPUs. It has not been run at this size.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: hy3-fp8
  # labels: {kueue.x-k8s.io/queue-name: calibration}  # To get all 64 GPUs at once, or none.
spec:
  model:
    uri: s3://models/hy3
    cacheClaim: model-cache  # ReadWriteMany. The model is copied once, before any GPU is held.
  dataset:
    uri: s3://data/chat.jsonl
    samples: 512
    maxLength: 16384
  parallelism:
    dataParallel: 4  # Changes how long the job takes, never its results.
    tensorParallel: 16
    gpusPerNode: 8  # So each replica is two pods.
    gpuMemory: 80Gi
  calibration:
    kvCache:
      granularity: per-head
      search: {samples: 64}
  quantization:
    scheme: fp8-static
    kvCache: {k: static, v: static}
    parallelism: 8  # Pods that refine it, with one GPU each.
  verification:
    dataset: {uri: "s3://data/held-out.jsonl"}
    maxPerplexityIncrease: 0.02
  output:
    uri: s3://artifacts/hy3-fp8
  storage:
    secretName: s3-credentials
    endpoint: https://minio.example.com:9000  # For a private CA, add its PEM text as caBundle.
  pods:
    calibrate:  # The verify pods take these too.
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      resources: {requests: {cpu: 32, memory: 256Gi}}
  activeDeadlineSeconds: 14400
