"""The Helm chart against a real Kubernetes API server with KubeRay's definitions. No operator runs, and no pod."""

import contextlib
import gzip
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.ray_cluster import free_ports, wait_until
from tests.test_chart import CHART, EVERYTHING, REQUIRED, head_of, render, workers_of

_VALUES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((CHART / "examples").glob("*.yaml"))}
_VALUES["everything"] = REQUIRED | EVERYTHING
_STRICT_APPLY = ("kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename=-")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command against a new API server on loopback, and returns what it prints."""
    programs = ("helm", "kubectl", "kube-apiserver", "etcd", "openssl")
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}")
    if not (definitions := os.environ.get("PACELINE_TEST_KUBERAY_CRDS")):
        pytest.skip("PACELINE_TEST_KUBERAY_CRDS does not name a folder with KubeRay's ray.io_rayjobs.yaml")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def run(*command, text=None):
        result = subprocess.run(command, input=text, env=env, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr)
        return result.stdout

    def start(*command):
        process = stack.enter_context(subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log))
        stack.callback(process.kill)
        return process

    def answers(*query):
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(RuntimeError):
            return run("kubectl", "get", *query)

    client, peer, port = free_ports(3)
    etcd = f"http://127.0.0.1:{client}"
    run("openssl", "genrsa", "-out", "account.key", "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        start("etcd", "--data-dir=etcd", *urls, f"--listen-peer-urls=http://127.0.0.1:{peer}")
        server = start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=account.key",
            "--service-account-signing-key-file=account.key",
            "--disable-admission-plugins=ServiceAccount",  # no controller is there to make the accounts
        )
        wait_until(lambda: answers("--raw=/readyz"), "the API server")
        (path,) = Path(definitions).glob("ray.io_rayjobs.yaml*")
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            run("kubectl", "create", "--filename=-", text=file.read())
        wait_until(lambda: answers("rayjobs", "--output=json"), "the RayJob definition")
        yield run


@pytest.mark.parametrize("name", _VALUES)
def test_an_example_is_valid_installs_and_upgrades(run, name):
    values = _VALUES[name]
    manifests = render(name, **values)
    # The RayJob's schema checks the shape of its pod templates, but not their names, mounts and quantities.
    templates = {"head": head_of(manifests["RayJob"]), "worker": workers_of(manifests["RayJob"])["template"]}
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": role}, "spec": pod["spec"]}
        for role, pod in templates.items()
    ]
    run(*_STRICT_APPLY, text=yaml.safe_dump_all([*manifests.values(), *pods]))

    def jobs():
        return json.loads(run("kubectl", "get", "rayjobs", f"-lapp.kubernetes.io/instance={name}", "-ojson"))["items"]

    notes = run("helm", "install", name, CHART, "--values=-", text=json.dumps(values))
    assert ("no API key" in notes) == ("apiKey" not in values)
    (before,) = jobs()
    run("helm", "upgrade", name, CHART, "--reuse-values", "--set=settings.max_num_seqs=7")
    (after,) = jobs()
    assert after["metadata"]["uid"] != before["metadata"]["uid"]
    assert "--max-num-seqs=7" in after["spec"]["entrypoint"]


def test_the_server_refuses_a_misspelt_field(run):
    job = render()["RayJob"]
    head_of(job)["spec"]["containers"][0]["resorces"] = {}
    with pytest.raises(RuntimeError, match=r"unknown field.*resorces"):
        run(*_STRICT_APPLY, text=json.dumps(job))
