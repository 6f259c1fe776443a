"""Runs the plan's units through the model, and merges their results into the artifacts.

Start with `runner`. Each data-parallel `rank` holds one replica of the model, and `dispatch` gives
it the next unit until none is left. `merging` then combines what the ranks stored.
"""
