"""The manifests of what a job owns: a batch Job for each stage, and a RayCluster for some."""
