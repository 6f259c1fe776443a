"""Parses a job's resources into the facts that decisions rest on. Start at `state`."""
