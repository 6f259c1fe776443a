"""Reads the model that a job starts from: its files, its config and its tensors.

Start at `source.SourceModel`. Its files come from an `origin`, which is a folder or the `hub`.
`checks` refuses a broken model, `weights` reads the values, and `identity` tells two models apart.
`names` and `families` know what the tensors' names mean.
"""
