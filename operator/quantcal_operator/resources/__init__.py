"""Builds the manifests of the resources that a job owns. Start at `stage_job`.

Every attempt at a stage has a batch Job. One that runs on Ray also has a RayCluster and a
NetworkPolicy. Nothing here does I/O.
"""
