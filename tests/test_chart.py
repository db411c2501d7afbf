"""What the Helm chart renders."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from paceline import __version__
from tests.ray_cluster import wait_until

DEPLOY = Path(__file__).parents[1] / "deploy"
CHART = DEPLOY / "helm" / "paceline"
REQUIRED = {"model": "org/model", "image": "registry.example.com/paceline:1"}
EVERYTHING = {
    "apiKey": {"value": "key 'one'"},
    "hubToken": {"existingSecret": "hub", "secretKey": "token"},
    "ingress": {"enabled": True, "host": "llm.example.com", "className": "nginx", "tlsSecretName": "tls"},
    "networkPolicy": {"enabled": True, "clients": [{"podSelector": {"matchLabels": {"app": "chat"}}}]},
    "cache": {"volume": {"persistentVolumeClaim": {"claimName": "cache"}}},
    "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
    "volumes": [{"name": "models", "hostPath": {"path": "/models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "paceline",
    "podAnnotations": {"note": "a: b"},
    "head": {"nodeSelector": {"pool": "cpu"}},
    "worker": {
        "gpuResourceName": "amd.com/cpx_nps4",
        "renderGroupIds": [992],
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "resources": {"requests": {"cpu": "500m"}},
    },
}

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")


def template(values, release="demo"):
    command = ["helm", "template", release, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(REQUIRED | values), capture_output=True, text=True)


def render(release="demo", **values):
    """The manifests, by kind."""
    result = template(values, release)
    assert result.returncode == 0, result.stderr
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(result.stdout) if manifest}


def head_of(job):
    return job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]


def workers_of(job):
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    return group


def stop_hook(job):
    return head_of(job)["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]


def variables(pod, secret=None):
    """The first container's environment. A reference is looked up in `secret`, or else left as it is."""
    found = {}
    for entry in pod["spec"]["containers"][0]["env"]:
        reference = entry.get("valueFrom", {}).get("secretKeyRef")
        if reference and secret and reference["name"] == secret["metadata"]["name"]:
            found[entry["name"]] = base64.b64decode(secret["data"][reference["key"]]).decode()
        else:
            found[entry["name"]] = reference or entry["value"]
    return found


def selects(labels, manifest):
    return labels.items() <= manifest["metadata"]["labels"].items()


def test_the_image_and_the_chart_agree():
    dockerfile, values = (DEPLOY / "Dockerfile.rocm").read_text(), yaml.safe_load((CHART / "values.yaml").read_text())
    assert re.findall(r"^ARG RAY_VERSION=(.*)", dockerfile, re.M) == [values["rayVersion"]]
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == [str(values["podSecurityContext"]["runAsUser"])]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@needs_helm
@pytest.mark.parametrize(
    ("group", "copies", "per_node", "num_pods", "per_pod"),
    [(1, 1, 8, 1, 1), (3, 1, 8, 1, 3), (4, 2, 8, 1, 8), (2, 4, 4, 2, 4), (16, 1, 8, 2, 8), (4, 3, 2, 6, 2)],
)
def test_gpus_are_dealt_out_to_pods(group, copies, per_node, num_pods, per_pod):
    manifests = render(tensorParallelSize=group, dataParallelSize=copies, gpusPerNode=per_node)
    workers = workers_of(manifests["RayJob"])
    assert (workers["replicas"], workers["rayStartParams"]["num-gpus"]) == (num_pods, str(per_pod))
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpu"] == per_pod
    assert "amd.com/gpu" not in json.dumps(head_of(manifests["RayJob"]))
    assert manifests["PodDisruptionBudget"]["spec"]["minAvailable"] == num_pods + 1


@needs_helm
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "set `model`"),
        ({"model": "--help"}, "model"),
        ({"image": ""}, "set `image`"),
        ({"tensorParallelSize": 0}, "tensorParallelSize"),
        ({"tensorParalelSize": 2}, "tensorParalelSize"),
        ({"tensorParallelSize": 3, "gpusPerNode": 2}, "gpusPerNode=2 cannot hold"),
        ({"tensorParallelSize": 3, "dataParallelSize": 4, "gpusPerNode": 4}, "gpusPerNode=4 cannot hold"),
        ({"tensorParallelSize": 2, "dataParallelSize": 3, "gpusPerNode": 4}, "gpusPerNode=4 cannot hold"),
        ({"settings": {"tensor_parallel_size": 2}}, "use the value `tensorParallelSize`"),
        ({"settings": {"api_key": "k"}}, "use the value `apiKey`"),
        ({"settings": {"a b": 1}}, "a b"),
        ({"settings": {"distributed_executor_backend": "uni"}}, "distributed_executor_backend"),
        ({"apiKey": {"value": "k", "existingSecret": "s"}}, "exclude each other"),
        ({"ingress": {"enabled": True, "host": "a.example.com"}}, "open the API to anyone"),
        ({"ingress": {"enabled": True}, "apiKey": {"value": "k"}}, "needs ingress.host"),
        ({"service": {"port": 8265}}, "taken by Ray"),
        ({"worker": {"resources": {"limits": {"amd.com/gpu": 4}}}}, "must not set amd.com/gpu"),
    ],
)
def test_an_impossible_combination_fails_at_render_time(values, cause):
    result = template(values)
    assert result.returncode != 0
    assert cause in result.stderr


def stand_in(folder, script):
    """An environment in which `paceline` is the script."""
    (folder / "paceline").write_text(f"#!{sys.executable}\n{script}")
    (folder / "paceline").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "TMPDIR": str(folder)}


@needs_helm
def test_values_reach_the_entrypoint_as_text_and_a_clean_exit_fails_the_job(tmp_path):
    text = 'it\'s "a" $HOME $(echo b) `echo c` \\n\n; é & {{ d }} # *'
    settings = {
        "served_model_name": [f"-{text}", "alias"],
        "max_model_len": 2_000_000,
        "gpu_memory_utilization": 0.5,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "speculative_config": {"method": "ngram"},
        "revision": None,
    }
    entrypoint = render(model=text, settings=settings)["RayJob"]["spec"]["entrypoint"]
    env = stand_in(tmp_path, "import json, sys; print(json.dumps(sys.argv[1:]))")
    result = subprocess.run(entrypoint, shell=True, env=env, capture_output=True, text=True)
    words = json.loads(result.stdout)
    assert words[:2] == ["serve", text]
    assert words[-7:] == [
        "--no-enable-prefix-caching",
        "--enforce-eager",
        "--gpu-memory-utilization=0.5",
        "--max-model-len=2000000",
        f"--served-model-name=-{text}",
        "--served-model-name=alias",
        '--speculative-config={"method":"ngram"}',
    ]
    assert result.returncode == 1


@needs_helm
def test_the_hook_does_not_signal_a_server_that_ray_is_stopping(tmp_path):
    job, pid_file = render()["RayJob"], tmp_path / "paceline.pid"
    server = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("serving", flush=True)
signal.sigwait([signal.SIGTERM])
print("hurried" if signal.sigtimedwait([signal.SIGTERM], 2) else "drained")
"""
    env, entrypoint = stand_in(tmp_path, server), job["spec"]["entrypoint"]
    with subprocess.Popen(entrypoint, shell=True, env=env, stdout=subprocess.PIPE, start_new_session=True) as shell:
        shell.stdout.readline()
        wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the pid file")
        os.killpg(shell.pid, signal.SIGTERM)
        wait_until(lambda: not pid_file.read_text(), "the entrypoint to note the signal")
        subprocess.run(stop_hook(job), env=env, check=True)
        assert shell.stdout.read() == b"drained\n"


@needs_helm
def test_the_job_is_renamed_exactly_when_it_must_restart():
    def name(**values):
        return render("r" * 53, **values)["RayJob"]["metadata"]["name"]

    changes = [{}, {"image": "other:2"}, {"settings": {"seed": 1}}, {"apiKey": {"value": "a"}}]
    names = [name(**values) for values in [*changes, {"apiKey": {"value": "b"}}]]
    assert len(set(names)) == len(names)
    assert max(map(len, names)) <= 47
    assert name(service={"type": "LoadBalancer"}, networkPolicy={"enabled": True}) == names[0]


@needs_helm
def test_secrets_stay_out_of_the_job_and_the_key_stays_on_the_head():
    manifests = render(**EVERYTHING)
    job, secret = manifests["RayJob"], manifests["Secret"]
    head, worker = variables(head_of(job), secret), variables(workers_of(job)["template"], secret)
    assert "key 'one'" not in json.dumps(job)
    assert head["PACELINE_API_KEY"] == variables(manifests["Pod"], secret)["PACELINE_API_KEY"] == "key 'one'"
    assert "PACELINE_API_KEY" not in worker
    assert head["HF_TOKEN"] == worker["HF_TOKEN"] == {"name": "hub", "key": "token"}
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


@needs_helm
def test_workers_can_open_their_gpus():
    pod = workers_of(render(**EVERYTHING, tensorParallelSize=2)["RayJob"])["template"]["spec"]
    assert pod["containers"][0]["resources"] == {"requests": {"cpu": "500m"}, "limits": {"amd.com/cpx_nps4": 2}}
    assert pod["securityContext"]["supplementalGroups"] == [992]
    assert [each["key"] for each in pod["tolerations"]] == ["dedicated", "amd.com/cpx_nps4"]


@needs_helm
def test_selectors_pick_this_release_only():
    ours, theirs = (render(release, **EVERYTHING, serviceMonitor={"enabled": True}) for release in ("blue", "green"))
    head, worker = head_of(ours["RayJob"]), workers_of(ours["RayJob"])["template"]
    pods = [head, worker, ours["Pod"], head_of(theirs["RayJob"])]
    assert [selects(ours["Service"]["spec"]["selector"], pod) for pod in pods] == [True, False, False, False]
    policy = ours["NetworkPolicy"]["spec"]
    for selector in (policy["podSelector"], policy["ingress"][0]["from"][0]["podSelector"]):
        assert [selects(selector["matchLabels"], pod) for pod in pods] == [True, True, True, False]
    monitored = ours["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert [selects(monitored, each["Service"]) for each in (ours, theirs)] == [True, False]
    named = {port["port"] for rule in policy["ingress"] for port in rule.get("ports", ())}
    named.add(ours["Service"]["spec"]["ports"][0]["targetPort"])
    assert named <= {port["name"] for port in head["spec"]["containers"][0]["ports"]}
