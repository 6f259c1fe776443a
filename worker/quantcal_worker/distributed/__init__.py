"""Runs replicas as Ray actors. Only this package imports Ray.

Start with `actor_pool`. `cluster` connects to Ray, and `placement` decides what a replica reserves.
"""
