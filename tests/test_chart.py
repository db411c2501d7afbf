"""What the Helm chart renders."""

import json
import re

import pytest
import yaml

from paceline import __version__
from paceline.device.chips import CHIPS
from paceline.server.app import App
from paceline.server.dispatcher import Dispatcher
from paceline.service.config import ServerConfig
from tests.chart import (
    CHART,
    DEPLOY,
    EVERYTHING,
    head_of,
    lifecycle_of,
    needs_helm,
    render,
    render_jobs,
    selects,
    serve_command,
    template,
    variables,
    workers_of,
)


def test_the_image_and_the_chart_agree():
    dockerfile, values = (DEPLOY / "Dockerfile.rocm").read_text(), yaml.safe_load((CHART / "values.yaml").read_text())
    assert re.findall(r"^ARG RAY_VERSION=(.*)", dockerfile, re.M) == [values["rayVersion"]]
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == [str(values["podSecurityContext"]["runAsUser"])]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_chip_table_does_not_warn_of_the_default_image():
    (release,) = re.findall(r"^ARG BASE_IMAGE=.*:rocm([\d.]+)_", (DEPLOY / "Dockerfile.rocm").read_text(), re.M)
    faulty = {fault.rocm for chip in CHIPS.values() for fault in chip.link_faults}
    assert [each for each in faulty if f"{release}.".startswith(f"{each}.")] == []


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
    # Here every copy of the model needs each pod, so a pod that leaves must have the whole replica drained.
    assert ("USR1" in lifecycle_of(workers["template"], "preStop")[-1]) == (copies == 1 or num_pods == 1)


@needs_helm
@pytest.mark.parametrize(
    ("group", "stages", "copies", "per_node", "num_pods", "per_pod"),
    [(1, 4, 1, 8, 1, 4), (8, 2, 1, 8, 2, 8), (2, 3, 1, 2, 3, 2), (2, 3, 2, 4, 3, 4), (16, 2, 1, 8, 4, 8)],
)
def test_a_stage_lies_within_a_pod_or_fills_several(group, stages, copies, per_node, num_pods, per_pod):
    sizes = {"tensorParallelSize": group, "pipelineParallelSize": stages, "dataParallelSize": copies}
    manifests = render(**sizes, gpusPerNode=per_node)
    workers = workers_of(manifests["RayJob"])
    assert (workers["replicas"], workers["rayStartParams"]["num-gpus"]) == (num_pods, str(per_pod))
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpu"] == per_pod
    assert manifests["PodDisruptionBudget"]["spec"]["minAvailable"] == num_pods + 1


@needs_helm
@pytest.mark.parametrize(("per_node", "drains"), [(4, True), (6, False), (2, False)])
def test_a_leaving_pod_drains_two_pipelines_only_if_they_share_a_pod(per_node, drains):
    job = render(tensorParallelSize=2, pipelineParallelSize=3, dataParallelSize=2, gpusPerNode=per_node)["RayJob"]
    assert ("USR1" in lifecycle_of(workers_of(job)["template"], "preStop")[-1]) == drains


@needs_helm
def test_one_stage_needs_no_flag_and_no_value():
    jobs = [render(**values)["RayJob"] for values in ({}, {"pipelineParallelSize": None})]  # as from --reuse-values
    assert jobs[0] == jobs[1]
    assert "pipeline" not in jobs[0]["spec"]["entrypoint"]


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
        ({"pipelineParallelSize": 0}, "pipelineParallelSize"),
        ({"pipelineParallelSize": 3, "gpusPerNode": 2}, "gpusPerNode=2 cannot hold 3 group"),
        ({"tensorParallelSize": 3, "pipelineParallelSize": 4, "gpusPerNode": 4}, "gpusPerNode=4 cannot hold"),
        ({"replicas": -1}, "replicas"),
        ({"podLabels": {"app.kubernetes.io/component": "api"}}, "must not set app.kubernetes.io/component"),
        ({"worker": {"podLabels": {"ray.io/group": "a"}}}, "must not set ray.io/group"),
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


@needs_helm
def test_the_job_is_renamed_exactly_when_it_must_restart():
    def name(**values):
        return render("r" * 53, **values)["RayJob"]["metadata"]["name"]

    changes = [{}, {"image": "other:2"}, {"settings": {"seed": 1}}, {"apiKey": {"value": "a"}}]
    names = [name(**values) for values in [*changes, {"apiKey": {"value": "b"}}]]
    assert len(set(names)) == len(names)
    assert name(service={"type": "LoadBalancer"}, networkPolicy={"enabled": True}) == names[0]


@needs_helm
def test_the_number_of_replicas_changes_no_replica():
    few, many = (render_jobs("r" * 53, replicas=count) for count in (1, 101))
    assert many[:1] == few
    names = {job["metadata"]["name"] for job in many}
    assert len(names) == 101
    assert max(map(len, names)) <= 47  # KubeRay's limit
    assert render_jobs(replicas=0) == []


@needs_helm
@pytest.mark.parametrize(
    ("settings", "seeds"),
    [
        ({}, [None, "2", "4"]),
        ({"seed": 2_000_000}, ["2000000", "2000002", "2000004"]),
        ({"seed": "null"}, ["null"] * 3),
    ],
)
def test_no_two_copies_of_the_model_share_a_seed(settings, seeds):
    commands = map(serve_command, render_jobs(replicas=3, dataParallelSize=2, settings=settings))
    assert [dict(word.split("=") for word in words if "=" in word).get("--seed") for words in commands] == seeds


@needs_helm
@pytest.mark.parametrize(("replicas", "least", "num_evictable"), [(2, 1, 1), (5, 1, 4), (5, 4, 1), (2, 3, 0)])
def test_the_budget_spares_a_pod_for_each_spare_replica(replicas, least, num_evictable):
    manifests = render(replicas=replicas, tensorParallelSize=16, podDisruptionBudget={"minReadyReplicas": least})
    assert manifests["PodDisruptionBudget"]["spec"]["minAvailable"] == 3 * replicas - num_evictable


@needs_helm
def test_a_role_adds_to_the_pod_values_that_both_share():
    job = render(**EVERYTHING)["RayJob"]
    head, worker = head_of(job), workers_of(job)["template"]
    assert selects({"team": "search", "tier": "cpu"}, head)
    assert selects({"team": "search", "tier": "gpu"}, worker)
    assert head["metadata"]["annotations"] == {"note": "a: b"}
    assert worker["metadata"]["annotations"] == {"note": "a: b", "networks": "rdma"}
    head, worker = head["spec"], worker["spec"]
    assert [[each["name"] for each in pod["initContainers"]] for pod in (head, worker)] == [
        ["fetch"],
        ["fetch", "check"],
    ]
    assert [pod["priorityClassName"] for pod in (head, worker)] == ["system-cluster-critical", "system-node-critical"]
    assert [pod.get("runtimeClassName") for pod in (head, worker)] == [None, "amd"]
    assert head["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert worker["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}


@needs_helm
def test_the_ingress_publishes_every_route_but_the_metrics():
    (rule,) = render(**EVERYTHING)["Ingress"]["spec"]["rules"]
    prefixes = tuple(path["path"].rstrip("/") + "/" for path in rule["http"]["paths"])
    routes = App(Dispatcher(ServerConfig(model="model")), None).asgi.routes
    assert [route.path for route in routes if not f"{route.path}/".startswith(prefixes)] == ["/metrics"]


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
