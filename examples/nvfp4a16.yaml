# NVFP4 weights and 16-bit inputs, which lose less and need no Blackwell GPU.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-8b-nvfp4a16
spec:
  model:
    uri: pvc://models/Qwen3-8B
  dataset:
    uri: pvc://data/chat.jsonl
    samples: 256
    maxLength: 2048
  quantization:
    scheme: nvfp4a16
  output:
    uri: pvc://artifacts/qwen3-8b-nvfp4a16
