"""Runs CalibrationJobs on Kubernetes.

`main` watches the cluster and tells `wakeups` which job to look at. For that job `controller`
reads what is `observed`, lets `reconcile` decide, and carries the decision out through `kube`.
`reconcile` is pure, as are its helpers: `children`, `diagnosis` and `report`.
"""
