"""The chart's own hooks, probe, entrypoint, environment and test, on a local Ray cluster shaped like the chart's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from huggingface_hub import try_to_load_from_cache

from tests.chart import head_of, lifecycle_of, localised, needs_helm, probe_of, render, variables, workers_of
from tests.ray_cluster import free_ports, ray_cluster, wait_until

pytestmark = pytest.mark.slow

NAME = 'it\'s "small" $HOME'


@needs_helm
def test_the_rendered_job_starts_before_its_workers_serves_from_two_stages_and_drains(tmp_path):
    (port,) = free_ports(1)
    manifests = render(
        model=str(Path(try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).parent),
        pipelineParallelSize=2,
        gpusPerNode=1,
        settings={"served_model_name": NAME, "max_model_len": 128, "pipeline_layer_partition": [12, 18]},
        apiKey={"value": "a-key"},
        cache={"mountPath": str(tmp_path)},
        service={"port": port},
        env=[{"name": "TMPDIR", "value": str(tmp_path)}],
        drainTimeoutSeconds=300,
    )
    secret, url = manifests["Secret"], f"http://127.0.0.1:{port}"
    head_env = variables(head_of(manifests["RayJob"]), secret)
    with ray_cluster(num_cpus=0, env=head_env) as cluster:
        job = localised(manifests, tmp_path, dashboard_port=httpx.URL(cluster.api_address).port, notice_s=6)
        head, worker = head_of(job), workers_of(job)["template"]
        (followed,) = re.findall(r"/tmp/ray/(\S+)", head["spec"]["containers"][1]["command"][-1])
        log = cluster.nodes[0].log.parent / followed
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        env = head_env | {"PATH": path, "RAY_AUTH_TOKEN": cluster.token, "FQ_RAY_IP": "127.0.0.1"}

        def run(command):
            return subprocess.run(command, env=env, capture_output=True, text=True)

        def as_operator(method, action=""):
            address = f"{cluster.api_address}/api/jobs/{job['spec']['jobId']}{action}"
            return httpx.request(method, address, headers=bearer(cluster.token), timeout=120).raise_for_status().json()

        for _ in range(2):
            run(lifecycle_of(head, "postStart")).check_returncode()
        wait_until(lambda: log.exists() and "Listening" in log.read_text(), "the server to listen")
        assert "still loading" in run(probe_of(job)).stderr
        cpus_for_gpus = int(workers_of(job)["rayStartParams"]["num-gpus"])
        pods = [
            cluster.add_node(cpus_for_gpus, env=variables(worker, secret)) for _ in range(workers_of(job)["replicas"])
        ]

        test_pod = manifests["Pod"]
        command = [sys.executable, *test_pod["spec"]["containers"][0]["command"][1:]]
        test_env = variables(test_pod, secret) | {"PACELINE_URL": url}
        with subprocess.Popen(command, env=test_env, stdout=subprocess.PIPE, text=True) as helm_test:
            try:
                wait_until(lambda: helm_test.poll() is not None or "Failure" in log.read_text(), "helm's test", 400)
            finally:
                helm_test.kill()
            assert "Paris" in helm_test.stdout.read(), log.read_text()
        run(probe_of(job)).check_returncode()
        assert as_operator("GET")["status"] == "RUNNING"
        assert [sum(each.name().startswith("ray::Rank") for each in pod.processes()) for pod in pods] == [1, 1]

        request = {"model": NAME, "prompt": "Once", "max_tokens": 40, "ignore_eos": True, "stream": True}
        assert httpx.post(f"{url}/v1/completions", json=request).status_code == 401

        # A deleted RayJob is stopped through Ray, and loses all its pods at once. A late request is still served.
        shell, flag, script = lifecycle_of(worker, "preStop")
        run([shell, flag, script.rpartition("; sleep")[0]]).check_returncode()
        wait_until(lambda: "A worker pod is leaving" in log.read_text(), "the worker's hook to reach the head")
        as_operator("POST", "/stop")
        assert "draining" in run(probe_of(job)).stderr
        with httpx.stream("POST", f"{url}/v1/completions", json=request, headers=bearer("a-key"), timeout=120) as reply:
            lines = reply.iter_lines()
            next(lines)
            assert "Draining" not in log.read_text()
            run(lifecycle_of(head, "preStop")).check_returncode()
            assert '"finish_reason":"length"' in "".join(lines)
        assert as_operator("GET")["status"] == "STOPPED"
        assert "Draining" in log.read_text()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}
