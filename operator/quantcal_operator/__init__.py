"""The operator, which runs CalibrationJobs on Kubernetes. Start at `controller.reconciler`.

Each package imports only those below it:

- `crd` generates the CustomResourceDefinition from the API's models.
- `main` watches the cluster, and queues each job that a change concerns.
- `controller` reconciles one job, and makes every request to the API server.
- `decide` chooses the job's next status, and what to create, patch and delete.
- `observed` parses the job's pods and workloads into the facts that `decide` needs.
- `resources` builds the manifests of the Jobs, RayClusters and NetworkPolicies.
- `common` holds the labels and the type of a manifest.
"""
