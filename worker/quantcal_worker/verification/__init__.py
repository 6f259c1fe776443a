"""Measures a checkpoint against its source, and decides whether it may be published.

Start with `gate`. It audits the checkpoint's files, has `launcher` start an engine for each of the
`evaluations` whose result is not in the `result_cache`, and judges the results by the job's limits.
"""
