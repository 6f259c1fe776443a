"""Finds what is wrong with a model from its config and its tensors' headers, before a GPU is held.

Start at the callers: `SourceModel` runs the quick checks, and `planning.model_checks` the others.
A check of the tensors returns None, or a predicate such as "lacks layer 3", which its caller puts
after the model's URI.
"""
