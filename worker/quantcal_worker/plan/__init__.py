"""Defines the plan that `prepare` stores and every later stage reads. Start at `types.Plan`."""
