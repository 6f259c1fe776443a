apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: format-1
spec:
  model: {uri: "pvc://format-1/source"}
  dataset: {uri: "pvc://format-1/rows.jsonl", samples: 4}
  engine: {device: cpu, dummyWeights: true, maxBatchedTokens: 16}
  calibration:
    collect: all
    kvCache: {granularity: per-head, search: {samples: 2, steps: 4}}
  output: {uri: "pvc://format-1/results"}
