"""A real two-node Kubernetes cluster with KubeRay and MinIO, on one machine, with no route out.

It needs root on a Debian-like machine, and installs its own programs on first use. The code for
cgroup v2 has not been run yet; that for v1 has.

Tests take the `cluster` fixture, and usually `namespace`: a new one that enforces Pod Security
`restricted`, and whose pods, events and logs are shown if the test fails.

    cluster.kubectl(*args), .helm(*args), .run(argv)    a CompletedProcess; raises unless
                                                        check=False. Also stdin, env, timeout.
    cluster.apply(objects, namespace)                   one dict or several
    cluster.dry_run(manifest, *flags)                   a CompletedProcess; stores nothing
    cluster.get(kind, name, namespace)                  parsed JSON, or None
    cluster.items(kind, namespace, selector)            a list of the same
    cluster.wait_until(condition, what, timeout=120)    the condition's first true value
    cluster.ending(pod, namespace)                      its phase and its log, once it has ended
    cluster.image_from(dockerfile)                      the name of an image on both nodes
    cluster.claim(name, namespace, folder)              a claim on a folder of the host
    cluster.dump(namespace)                             workloads, events and logs, as text
    cluster.s3.endpoint, .credentials                   for pods and `cluster.run`
    cluster.s3.make_bucket()                            "s3://NAME"
    cluster.s3.upload(path, uri), .download(uri, path), .list(uri)

    with cluster.namespace(labels) as name: ...
    with cluster.built_images("buildah", names, "node1"): ...
    with cluster.gpus(8): ...                           on each node, in place of 4
    with cluster.without_kuberay(): ...
    with cluster.private_s3() as s3: ...                a second MinIO, with the same methods
    with s3.stopped(): ...
    with cluster.kueue() as queue:                      its first use builds Kueue, for minutes
        labels = queue(namespace, gpus=8, held=False)   call it again to change the queue

The labels in `admission` make a namespace assign user ids, or give a pod a sidecar.

`image_from` builds nothing. Its image has the Dockerfile's entry point, user and settings, over the
Python environment that runs the tests, so a change to the source reaches the next pod. Each node
claims 4 GPUs and at least 16 CPUs, whatever the machine has. Pods cannot download: upload first.

To look around, or to save the start on each run:

    python -m tests.cluster.testbed up
    python -m tests.cluster.testbed exec -- kubectl get pods --all-namespaces
    QUANTCAL_TESTBED_KEEP=1 pytest tests/cluster        reuses the cluster and leaves it up
    python -m tests.cluster.testbed down

Programs, state and logs are in ~/.cache/quantcal/testbed, or in QUANTCAL_TESTBED_CACHE.
"""

from .host import why_unsupported
from .lifecycle import running

__all__ = ["running", "why_unsupported"]
