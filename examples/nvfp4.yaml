# 4-bit floats for weights and inputs, which Blackwell GPUs multiply natively.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-8b-nvfp4
spec:
  model:
    uri: pvc://models/Qwen3-8B
  dataset:
    uri: pvc://data/chat.jsonl
    samples: 256
    maxLength: 2048
  quantization:
    scheme: nvfp4
    format: modelopt  # Or compressed-tensors, the default.
    kvCache: {}  # Also writes scales for an FP8 KV cache.
  output:
    uri: pvc://artifacts/qwen3-8b-nvfp4
