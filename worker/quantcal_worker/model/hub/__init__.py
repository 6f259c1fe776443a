"""Reads models and datasets from the Hugging Face Hub.

Start at `origin`, which chooses between the `cache` and the `client`. The client sends its
`requests`, and `spool` joins many small reads into few.
"""
