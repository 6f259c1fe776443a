"""The worker is what the pods run, and what `quantcal run` runs on one machine.

Start reading at `stages`. Each package imports only those below it:

    cli           turns a command and a job file into a spec
    stages        runs prepare, calibrate, merge, search, quantize and verify, one file each
    report        writes report.json, report.html and the model card
    verification  compares the checkpoint with its source, and decides whether it is published
    checkpoint    writes the checkpoint
    calibration   runs the plan's units on the ranks, and writes the JSON artifacts
    planning      checks a job and makes its plan
    workspace     keeps the output's folders, locks and stored work
    distributed   runs a pool of actors, and alone imports Ray
    engine        hooks observers into the model, and alone imports vLLM
    tasks         scores models on lm-eval's tasks, and alone imports it
    metrics       computes KL divergence, perplexity and latency
    refinement    rounds the weights layer by layer, while it runs the model in transformers
    quantization  holds the quantization plan, the weight algorithms and the formats
    statistics    merges, stores and reads the activation statistics
    plan          defines the types of the stored plan
    dataset       turns a dataset's files into token ids
    model         reads a model's config and weights, and knows its family
    storage       reads and writes files on disks and in object stores
    common        holds errors, digests, progress and redaction
"""
