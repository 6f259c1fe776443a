"""Turns a spec, a model and a dataset into a plan, or refuses them."""
