"""Decides a job's status and actions from its observed state. Start at `decision`.

Nothing here does I/O or keeps state, so a reconcile may be repeated, or cut short at any point.
"""
