"""Keeps a job's output in storage: its directories, their locks, and the work in progress.

Start at `context`, which each stage opens, and then `workspace`. `output_dir` locks one directory
for one run, `switch` replaces finished results, and `work` holds what the stages pass on.
"""
