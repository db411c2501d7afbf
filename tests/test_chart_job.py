"""The chart's own entrypoint, environment, test and stop hook, on a local Ray cluster shaped like the chart's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import yaml
from huggingface_hub import try_to_load_from_cache

from tests.ray_cluster import free_ports, ray_cluster, wait_until
from tests.test_chart import head_of, needs_helm, render, stop_hook, variables, workers_of

NAME = 'it\'s "small" $HOME'


@needs_helm
def test_the_rendered_job_serves_drains_and_ends_as_failed(tmp_path):
    (port,) = free_ports(1)
    manifests = render(
        model=str(Path(try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).parent),
        settings={"served_model_name": NAME, "max_model_len": 128},
        apiKey={"value": "a-key"},
        cache={"mountPath": str(tmp_path)},
        service={"port": port},
        env=[{"name": "TMPDIR", "value": str(tmp_path)}],
        drainTimeoutSeconds=300,
    )
    job, secret, url = manifests["RayJob"], manifests["Secret"], f"http://127.0.0.1:{port}"
    spec, head_env = job["spec"], variables(head_of(job), secret)
    with ray_cluster(num_cpus=0, env=head_env) as cluster:
        cluster.add_node(env=variables(workers_of(job)["template"], secret))
        jobs = httpx.Client(base_url=cluster.api_address, headers=bearer(cluster.token), timeout=120)
        submission = {
            "entrypoint": spec["entrypoint"],
            "submission_id": spec["jobId"],
            "runtime_env": yaml.safe_load(spec["runtimeEnvYAML"]),
        }
        with jobs:
            jobs.post("/api/jobs/", json=submission).raise_for_status()

            def state():
                return jobs.get(f"/api/jobs/{spec['jobId']}").json()

            test_pod = manifests["Pod"]
            command = [sys.executable, *test_pod["spec"]["containers"][0]["command"][1:]]
            env = variables(test_pod, secret) | {"PACELINE_URL": url}
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as helm_test:
                try:
                    wait_until(lambda: helm_test.poll() is not None or state()["end_time"], "helm's test", 400)
                finally:
                    helm_test.kill()
                assert "Paris" in helm_test.stdout.read(), state()["message"]

            request = {"model": NAME, "prompt": "Once", "max_tokens": 40, "ignore_eos": True, "stream": True}
            assert httpx.post(f"{url}/v1/completions", json=request).status_code == 401
            with httpx.stream(
                "POST", f"{url}/v1/completions", json=request, headers=bearer("a-key"), timeout=120
            ) as reply:
                lines = reply.iter_lines()
                next(lines)
                subprocess.run(stop_hook(job), env=os.environ | head_env, check=True)
                assert '"finish_reason":"length"' in "".join(lines)
            wait_until(lambda: state()["end_time"], "the job to end")
            assert state()["status"] == "FAILED"
        (followed,) = re.findall(r"/tmp/ray/(\S+)", head_of(job)["spec"]["containers"][1]["command"][-1])
        assert "Draining" in (cluster.nodes[0].log.parent / followed).read_text()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}
