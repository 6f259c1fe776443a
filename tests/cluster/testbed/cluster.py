"""What a test holds: a handle on the running cluster. It keeps no state of its own."""

import contextlib
import uuid
from pathlib import Path

from tests.support import commands

from . import client, diagnosis, images, kuberay, kueue, nodes
from .s3 import S3


class Cluster:
    s3 = S3("minio", 9000)

    run = staticmethod(client.run)
    kubectl = staticmethod(client.kubectl)
    helm = staticmethod(client.helm)
    apply = staticmethod(client.apply)
    dry_run = staticmethod(client.dry_run)
    get = staticmethod(client.get)
    items = staticmethod(client.items)
    wait_for_crds = staticmethod(client.wait_for_crds)
    wait_until = staticmethod(commands.wait_until)
    dump = staticmethod(diagnosis.dump)

    def image_from(self, dockerfile):
        """Put an image that starts as the Dockerfile says on each node, and return its name."""
        image = images.from_dockerfile(Path(dockerfile))
        nodes.load_image(image)
        return image.name

    @contextlib.contextmanager
    def built_images(self, builder, names, node_name):
        """Images that buildah or docker holds are on one node inside the block."""
        (node,) = (each for each in nodes.NODES if each.name == node_name)
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.callback(nodes.remove_image, name, node)
                nodes.load_built_image(builder, name, node)
            yield

    @contextlib.contextmanager
    def namespace(self, labels=None):
        """A new namespace that enforces Pod Security `restricted`, deleted after the block."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": restricted | (labels or {})}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            self.wait_until(
                lambda: self.get("serviceaccount", "default", name), "a service account"
            )
            yield name
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
            self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false", "-n", name)
            # The next test needs the GPUs that these pods hold.
            self.wait_until(
                lambda: not any(map(_asks_for_gpus, self.items("pods", name))), "free GPUs"
            )

    def claim(self, name, namespace, folder):
        """Bind a PersistentVolumeClaim to a host folder, which any pod on any node may write."""
        folder = Path(folder).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        volume, size = f"{namespace}-{name}", {"storage": "10Gi"}
        terms = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        offer = terms | {"capacity": size, "hostPath": {"path": str(folder)}}
        request = terms | {"resources": {"requests": size}, "volumeName": volume}
        self.apply(_object("PersistentVolume", volume, offer))
        self.apply(_object("PersistentVolumeClaim", name, request), namespace)
        self.wait_until(
            lambda: (
                self.get("persistentvolumeclaim", name, namespace)["status"]["phase"] == "Bound"
            ),
            f"claim {name} to be bound",
        )

    def ending(self, pod, namespace):
        """Wait for a pod to end, and return its phase and its log."""

        def last_phase():
            phase = self.get("pod", pod, namespace)["status"]["phase"]
            return phase if phase in ("Succeeded", "Failed") else None

        phase = self.wait_until(last_phase, f"pod {pod} to end")
        return phase, self.kubectl("logs", pod, f"--namespace={namespace}").stdout

    @contextlib.contextmanager
    def private_s3(self):
        """A second MinIO runs inside the block, so that stopping it disturbs no other job."""
        store = S3("private-minio", 9001)
        try:
            store.start()
            yield store
        finally:
            store.stop()

    @contextlib.contextmanager
    def gpus(self, count):
        """Each node offers `count` fake GPUs inside the block."""
        try:
            nodes.set_gpus(count)
            yield
        finally:
            nodes.set_gpus(nodes.GPUS)

    @contextlib.contextmanager
    def without_kuberay(self):
        """KubeRay's CRDs and operator are gone inside the block, and with them every RayCluster."""
        try:
            kuberay.remove()
            yield
        finally:
            kuberay.add()

    @contextlib.contextmanager
    def kueue(self):
        """Kueue runs inside the block, which gets the function `kueue.queue`."""
        try:
            kueue.add()
            yield kueue.queue
        finally:
            kueue.remove()


def _asks_for_gpus(pod):
    limits = (each["resources"].get("limits", {}) for each in pod["spec"]["containers"])
    return any(nodes.GPU_RESOURCE in each for each in limits)


def _object(kind, name, spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
