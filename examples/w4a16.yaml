# 4-bit weights and 16-bit activations, with the model, the data and the results on claims.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-8b-w4a16
spec:
  model:
    uri: pvc://models/Qwen3-8B  # Mounted, never copied.
  dataset:
    uri: pvc://data/chat.jsonl
    samples: 256
    seed: 1  # A random sample, not the first rows.
    maxLength: 2048
  quantization:
    scheme: w4a16  # Clipping and error feedback are on by default.
    groupSize: 128  # Smaller groups lose less, and store more scales.
    parallelism: 4
  verification:
    maxPerplexityIncrease: 0.1
    serving: {}  # Also times both models.
  output:
    uri: pvc://artifacts/qwen3-8b-w4a16
