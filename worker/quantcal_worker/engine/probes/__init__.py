"""Probes that read or alter a model inside a vLLM worker, for verification.

Start with `engine.eval_engine`, which reaches each of them through `engine.extension`.
"""
