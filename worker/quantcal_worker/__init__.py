"""The worker: what the pods run, and what `quantcal run` runs on one machine.

Data moves one way, and `stages` tells the story:

    cli, jobfile       a command and a file become a spec
    source, dataset    the inputs are read
    planning           they are checked, and become a plan
    ranks, engine      replicas of vLLM run the plan's units
    collect            what the engine's taps see is reduced on the device
    statistics         partial results merge into the JSON artifacts
    checkpoint         the source's tensors and the artifacts become a checkpoint
    verification       vLLM serves the source and the checkpoint, and a gate compares them
    report             all of it becomes report.json and report.html
"""
