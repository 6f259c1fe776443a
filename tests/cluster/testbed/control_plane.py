"""etcd, the API server, the controllers, the scheduler and DNS, all in the hub's network."""

from . import client, credentials, daemons, network
from .credentials import certificate, key
from .network import HUB_ADDRESS, SERVICES
from .paths import STATE

ETCD = "http://127.0.0.1:2379"

# With no forwarder, only the cluster's own names resolve.
COREFILE = f"""\
. {{
    bind {HUB_ADDRESS}
    errors
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {credentials.kubeconfig("admin")} testbed
        pods insecure
    }}
}}
"""


def start():
    _start_api_server()
    client.start_proxy()
    _start_controller(
        "kube-controller-manager",
        "--use-service-account-credentials",
        f"--service-account-private-key-file={key('apiserver')}",
        f"--root-ca-file={certificate('ca')}",
        f"--flex-volume-plugin-dir={STATE / 'volume-plugins'}",
        "--pvclaimbinder-sync-period=1s",
    )
    _start_controller("kube-scheduler")
    (STATE / "Corefile").write_text(COREFILE)
    _start("coredns", "-conf", STATE / "Corefile")


def _start_api_server():
    _start(
        "etcd",
        f"--data-dir={STATE / 'etcd'}",
        f"--listen-client-urls={ETCD}",
        f"--advertise-client-urls={ETCD}",
        "--unsafe-no-fsync",
    )
    _start(
        "kube-apiserver",
        f"--etcd-servers={ETCD}",
        f"--advertise-address={HUB_ADDRESS}",
        f"--bind-address={HUB_ADDRESS}",
        f"--secure-port={credentials.API_PORT}",
        f"--service-cluster-ip-range={SERVICES}",
        f"--tls-cert-file={certificate('apiserver')}",
        f"--tls-private-key-file={key('apiserver')}",
        f"--client-ca-file={certificate('ca')}",
        "--authorization-mode=Node,RBAC",
        # The strictest clusters check owner references, so the chart's RBAC must allow for it.
        "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
        # Tests assign user ids and inject sidecars with these policies, as platforms do by webhook.
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        # Each of these scans every kind in the background, and waits in vain on this etcd.
        "--feature-gates=DetectCacheInconsistency=false,SizeBasedListCostEstimate=false",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={certificate('apiserver')}",
        f"--service-account-signing-key-file={key('apiserver')}",
        f"--kubelet-client-certificate={certificate('admin')}",
        f"--kubelet-client-key={key('admin')}",
        "--kubelet-preferred-address-types=InternalIP",
    )
    daemons.wait_for("kube-apiserver", lambda: client.kubectl("get", "--raw=/readyz"))


def _start_controller(program, *flags):
    kubeconfig = credentials.add_user(program, f"/CN=system:{program}")
    _start(program, f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0", *flags)


def _start(program, *flags):
    daemons.start(program, [*network.inside(), program, *flags])
