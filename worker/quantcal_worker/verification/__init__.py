"""Serves the source and then the checkpoint, and decides whether the checkpoint may be published.

`audit` needs only the files. Then `measurer` runs each model in turn and leaves what it found in
`records`, from which `gate` judges, as often as the limits change.
"""
