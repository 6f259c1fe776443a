"""Reconciles one job against the API server. Start at `reconciler`."""
