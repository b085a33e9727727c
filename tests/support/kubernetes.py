"""A Kubernetes API server on loopback, with no nodes."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from tests.conftest import missing
from tests.support.servers import free_port, wait_for

_HOW = "micromamba create -p DIR -c conda-forge kubernetes-server kubernetes-client etcd docker-compose"


def cluster_tool(name):
    return shutil.which(name) or missing(name, _HOW)


@contextmanager
def api_server(folder):
    """Yields the start of a kubectl command."""
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
    etcd = [cluster_tool("etcd"), "--data-dir=etcd", f"--listen-peer-urls={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server = [cluster_tool("kube-apiserver"), f"--etcd-servers={store}", "--cert-dir=.", "--token-auth-file=tokens.csv"]
    server += ["--bind-address=127.0.0.1", f"--secure-port={port}", "--service-cluster-ip-range=10.0.0.0/24"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-account-issuer=test"]
    server += ["--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"]
    kubectl = [cluster_tool("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=token"]
    kubectl += [f"--certificate-authority={folder / 'apiserver.crt'}", f"--cache-dir={folder / 'cache'}"]
    with ExitStack() as stack:
        for command in (etcd, server):
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder)).kill)
        ask = [*kubectl, "get", "namespace", "default"]
        wait_for(lambda: subprocess.run(ask, capture_output=True).returncode == 0, 90)
        yield kubectl
