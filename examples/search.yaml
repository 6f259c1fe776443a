# The smallest mix of NVFP4 and FP8 that stays within a KL of 0.03, and keeps its GSM8K score.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-30b-search
spec:
  model:
    uri: hf://Qwen/Qwen3-30B-A3B
  dataset:
    uri: s3://data/chat.jsonl
  parallelism:
    dataParallel: 2
    tensorParallel: 2
  quantization:
    scheme: nvfp4
    search: {}  # Or `{maxSize: 20Gi}`, for the most accurate checkpoint that fits.
  verification:
    maxKl: 0.03
    tasks:
      - {name: gsm8k, minRecovery: 0.98}
  output:
    uri: s3://artifacts/qwen3-30b-search
  storage:
    secretName: s3
