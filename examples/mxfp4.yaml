# MXFP4 weights and inputs in the routed experts, which hold most of this model's weights.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-30b-a3b-mxfp4
spec:
  model:
    uri: pvc://models/Qwen3-30B-A3B
  dataset:
    uri: pvc://data/chat.jsonl
    samples: 256
    maxLength: 2048
  parallelism:
    tensorParallel: 2
  quantization:
    scheme: mxfp4
    modules: routed-experts
  output:
    uri: pvc://artifacts/qwen3-30b-a3b-mxfp4
