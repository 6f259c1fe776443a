"""Scores models on lm-eval's tasks.

lm-eval never sees an engine. It runs once to give its requests, which are stored as tokens for any
engine to answer, and once for each model to score the answers. Start with `harness`.
"""
