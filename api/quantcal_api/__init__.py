"""What the operator and the worker agree on: the spec, the status and how a stage ends."""
