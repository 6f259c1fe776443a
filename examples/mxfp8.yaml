# FP8 weights and inputs with a scale for every 32 values, which Blackwell GPUs multiply natively.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-8b-mxfp8
spec:
  model:
    uri: pvc://models/Qwen3-8B
  dataset:
    uri: pvc://data/chat.jsonl
    samples: 256
    maxLength: 2048
  quantization:
    scheme: mxfp8
  output:
    uri: pvc://artifacts/qwen3-8b-mxfp8
