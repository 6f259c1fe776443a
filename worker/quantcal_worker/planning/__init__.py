"""Turns a spec, a model and a dataset into a plan, or refuses them.

Start at `planner.plan_job`, which calls each of the other modules in turn.
"""
