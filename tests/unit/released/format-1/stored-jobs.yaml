# As the API server held them: at work, succeeded and failed.
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-fp8
  namespace: test-0b1ef33e
  uid: 70c11ece-712d-416d-b44b-fd897abef85f
  generation: 1
spec:
  backoffLimit: 0
  calibration:
    collect: auto
    kvCache:
      granularity: per-tensor
      search:
        maxMultiplier: 16
        minMultiplier: 0.8
        steps: 50
    mtp: auto
  cleanupAfterSeconds: 86400
  dataset:
    samples: 8
    skipBadRows: false
    uri: s3://test-28647f1a/rows.jsonl
  engine:
    device: cpu
    dtype: auto
    dummyWeights: false
    gpuMemoryUtilization: 0.85
    maxBatchedTokens: 64
  model:
    trustRemoteCode: false
    uri: s3://test-28647f1a/tiny
  output:
    overwrite: false
    uri: s3://test-28647f1a/out/docs
  parallelism:
    dataParallel: 1
    gpusPerNode: 8
    placementStrategy: PACK
    tensorParallel: 1
  pods:
    claims:
    - name: site
      readOnly: false
    env:
    - name: PYTHONPATH
      value: /mnt/claims/site
    - name: VLLM_CACHE_ROOT
      value: /mnt/claims/site/vllm
    rdma: false
    resources:
      requests:
        cpu: 500m
        memory: 256Mi
  provisioningDeadlineSeconds: 1800
  quantization:
    clipping: true
    errorFeedback: true
    format: compressed-tensors
    kvCache:
      k: static
      v: static
    modules: all
    parallelism: 1
    scheme: fp8-static
    smoothing: true
  storage:
    endpoint: http://10.77.0.1:9000
    secretName: s3-credentials
  suspend: false
  verification:
    dataset:
      samples: 4
      skipBadRows: false
    enabled: true
    maxKl: 0.5
    maxPerplexityIncrease: 0.5
status:
  attempt:
    samplesBefore: 0
  conditions:
  - lastTransitionTime: '2026-12-26T07:11:40Z'
    message: Job qwen3-fp8-8bdae6cc-calibrate-1 is running
    observedGeneration: 1
    reason: Running
    status: 'False'
    type: Ready
  - lastTransitionTime: '2026-12-26T07:11:40Z'
    message: Job qwen3-fp8-8bdae6cc-calibrate-1 is running
    observedGeneration: 1
    reason: Running
    status: 'True'
    type: Reconciling
  gpus: 0
  observedGeneration: 1
  phase: Calibrating
  plan:
    calibrated: false
    checkpointBytes: 558704
    fingerprint: d6cd89c788bb86c87431da36b06e5b36c87611a2e147ce0099403fd1238aa1dc
    measured: false
    modelBytes: 856104
    samples: 8
    skippedRows: 0
    tokens: 428
    units: 3
  progress:
    samplesDone: 0
    summary: 0/8
    updateTime: '2026-12-26T07:11:49Z'
  stages:
  - attempts: 1
    completionTime: '2026-12-26T07:11:49Z'
    faults: 0
    fruitlessAttempts: 0
    name: prepare
    startTime: '2026-12-26T07:11:40Z'
  - attempts: 1
    faults: 0
    fruitlessAttempts: 0
    name: calibrate
    startTime: '2026-12-26T07:11:49Z'
  startTime: '2026-12-26T07:11:40Z'
  workerImage: localhost/quantcal:t76e1ded8090c
---
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: qwen3-fp8
  namespace: test-0b1ef33e
  uid: 70c11ece-712d-416d-b44b-fd897abef85f
  generation: 1
spec:
  backoffLimit: 0
  calibration:
    collect: auto
    kvCache:
      granularity: per-tensor
      search:
        maxMultiplier: 16
        minMultiplier: 0.8
        steps: 50
    mtp: auto
  cleanupAfterSeconds: 86400
  dataset:
    samples: 8
    skipBadRows: false
    uri: s3://test-28647f1a/rows.jsonl
  engine:
    device: cpu
    dtype: auto
    dummyWeights: false
    gpuMemoryUtilization: 0.85
    maxBatchedTokens: 64
  model:
    trustRemoteCode: false
    uri: s3://test-28647f1a/tiny
  output:
    overwrite: false
    uri: s3://test-28647f1a/out/docs
  parallelism:
    dataParallel: 1
    gpusPerNode: 8
    placementStrategy: PACK
    tensorParallel: 1
  pods:
    claims:
    - name: site
      readOnly: false
    env:
    - name: PYTHONPATH
      value: /mnt/claims/site
    - name: VLLM_CACHE_ROOT
      value: /mnt/claims/site/vllm
    rdma: false
    resources:
      requests:
        cpu: 500m
        memory: 256Mi
  provisioningDeadlineSeconds: 1800
  quantization:
    clipping: true
    errorFeedback: true
    format: compressed-tensors
    kvCache:
      k: static
      v: static
    modules: all
    parallelism: 1
    scheme: fp8-static
    smoothing: true
  storage:
    endpoint: http://10.77.0.1:9000
    secretName: s3-credentials
  suspend: false
  verification:
    dataset:
      samples: 4
      skipBadRows: false
    enabled: true
    maxKl: 0.5
    maxPerplexityIncrease: 0.5
status:
  accuracy:
    basePerplexity: 860.1956205523696
    kl: 0.0019843342846191992
    perplexity: 860.3928358925289
    top1Agreement: 0.8952380952380953
  completionTime: '2026-12-26T07:13:53Z'
  conditions:
  - lastTransitionTime: '2026-12-26T07:13:53Z'
    message: Every stage has finished
    observedGeneration: 1
    reason: Succeeded
    status: 'True'
    type: Ready
  gpus: 0
  observedGeneration: 1
  outputs:
    calibration: s3://test-28647f1a/out/docs/calibration
    model: s3://test-28647f1a/out/docs/model
    report: s3://test-28647f1a/out/docs/report.html
  phase: Succeeded
  plan:
    calibrated: false
    checkpointBytes: 558704
    fingerprint: d6cd89c788bb86c87431da36b06e5b36c87611a2e147ce0099403fd1238aa1dc
    measured: false
    modelBytes: 856104
    samples: 8
    skippedRows: 0
    tokens: 428
    units: 3
  progress:
    samplesDone: 8
    summary: 8/8
    updateTime: '2026-12-26T07:12:59Z'
  stages:
  - attempts: 1
    completionTime: '2026-12-26T07:11:49Z'
    faults: 0
    fruitlessAttempts: 0
    name: prepare
    startTime: '2026-12-26T07:11:40Z'
  - attempts: 1
    completionTime: '2026-12-26T07:12:59Z'
    faults: 0
    fruitlessAttempts: 0
    name: calibrate
    startTime: '2026-12-26T07:11:49Z'
  - attempts: 1
    completionTime: '2026-12-26T07:13:08Z'
    faults: 0
    fruitlessAttempts: 0
    name: merge
    startTime: '2026-12-26T07:12:59Z'
  - attempts: 1
    completionTime: '2026-12-26T07:13:16Z'
    faults: 0
    fruitlessAttempts: 0
    name: quantize
    startTime: '2026-12-26T07:13:08Z'
  - attempts: 1
    completionTime: '2026-12-26T07:13:53Z'
    faults: 0
    fruitlessAttempts: 0
    name: verify
    startTime: '2026-12-26T07:13:16Z'
  startTime: '2026-12-26T07:11:40Z'
  workerImage: localhost/quantcal:t76e1ded8090c
---
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: malformed
  namespace: test-0b1ef33e
  uid: f01f0558-0d30-464e-84ce-2cc061e273e1
  generation: 1
spec:
  backoffLimit: 0
  calibration:
    collect: auto
    kvCache:
      granularity: per-tensor
      search:
        maxMultiplier: 16
        minMultiplier: 0.8
        steps: 50
    mtp: auto
  cleanupAfterSeconds: 86400
  dataset:
    samples: 512
    skipBadRows: false
    uri: s3://test-28647f1a/malformed.jsonl
  engine:
    device: cpu
    dtype: auto
    dummyWeights: false
    gpuMemoryUtilization: 0.85
    maxBatchedTokens: 64
  model:
    trustRemoteCode: false
    uri: s3://test-28647f1a/tiny
  output:
    overwrite: false
    uri: s3://test-28647f1a/out/malformed
  parallelism:
    dataParallel: 1
    gpusPerNode: 8
    placementStrategy: PACK
    tensorParallel: 1
  pods:
    claims:
    - name: site
      readOnly: false
    env:
    - name: PYTHONPATH
      value: /mnt/claims/site
    - name: VLLM_CACHE_ROOT
      value: /mnt/claims/site/vllm
    rdma: false
    resources:
      requests:
        cpu: 500m
        memory: 256Mi
  provisioningDeadlineSeconds: 1800
  quantization:
    clipping: true
    errorFeedback: true
    format: compressed-tensors
    kvCache:
      k: static
      v: static
    modules: all
    parallelism: 1
    scheme: fp8-static
    smoothing: true
  storage:
    endpoint: http://10.77.0.1:9000
    secretName: s3-credentials
  suspend: false
  verification:
    dataset:
      samples: 4
      skipBadRows: false
    enabled: true
    maxKl: 0.5
    maxPerplexityIncrease: 0.5
status:
  completionTime: '2026-12-26T07:14:02Z'
  conditions:
  - lastTransitionTime: '2026-12-26T07:13:55Z'
    message: 's3://test-28647f1a/malformed.jsonl, line 2: not valid JSON (Expecting value: column 18).
      To pass over bad rows, set `skipBadRows`'
    observedGeneration: 1
    reason: InvalidDataset
    status: 'False'
    type: Ready
  - lastTransitionTime: '2026-12-26T07:14:02Z'
    message: 's3://test-28647f1a/malformed.jsonl, line 2: not valid JSON (Expecting value: column 18).
      To pass over bad rows, set `skipBadRows`'
    observedGeneration: 1
    reason: InvalidDataset
    status: 'True'
    type: Stalled
  failure:
    cause: InvalidDataset
    message: 's3://test-28647f1a/malformed.jsonl, line 2: not valid JSON (Expecting value: column 18).
      To pass over bad rows, set `skipBadRows`'
  gpus: 0
  observedGeneration: 1
  phase: Failed
  stages:
  - attempts: 1
    faults: 1
    fruitlessAttempts: 0
    lastFault: 'InvalidDataset: s3://test-28647f1a/malformed.jsonl, line 2: not valid JSON (Expecting
      value: column 18). To pass over bad rows, set `skipBadRows`'
    name: prepare
    startTime: '2026-12-26T07:13:55Z'
  startTime: '2026-12-26T07:13:55Z'
  workerImage: localhost/quantcal:t76e1ded8090c
