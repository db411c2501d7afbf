"""What an operator sees of a server that was started with a line for vLLM: TLS, CORS, the log and the metrics."""

import asyncio
import json
import logging
import os
import re
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.server.dispatcher import Dispatcher
from paceline.server.http_server import HttpServer
from paceline.server.listener import listen, url_of
from paceline.server.middleware import wrapped
from paceline.server.rates import log_rates
from paceline.server.replies import json_response
from paceline.service.config import ServerConfig
from tests.ray_cluster import wait_until
from tests.serving import ENDLESS, events, serving, tiny_model

pytestmark = pytest.mark.slow

DASHBOARD = Path(__file__).parents[1] / "deploy" / "grafana" / "paceline.json"
ORIGIN = "https://app.example"
SHORT = {"prompt": "A secret prompt", "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def pem_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", certificate],
        check=True,
    )
    return certificate, key


@pytest.fixture(scope="module")
def server(tmp_path_factory, pem_files):
    folder, (certificate, key) = tmp_path_factory.mktemp("operation"), pem_files
    line = f"""--served_model_name tiny other --api-key first-key second-key --ssl-keyfile {key} --ssl-certfile
        {certificate} --allowed-origins ["{ORIGIN}"] --root-path /llm/ --max-model-len 32k --max-num-seqs 1
        --enable-auto-tool-choice --distributed-executor-backend mp --export-vllm-metrics
        --chat-template {{{{messages[0].content}}}}!"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", certificate)
        with serving(*tiny_model(folder), *line.split()) as server:
            server.http.headers["x-api-key"] = "second-key"
            yield server
            assert not re.search("secret|-key\\b|Traceback", server.log())


def logged(server, request_id):
    """The request's line, as its level, its route and status, and its fields."""
    found = server.await_log(rf"(?m)^\d{{4}}-\d\d-\d\d [\d:]{{8}} (\w+) (\w+ \S+ \d+) id={re.escape(request_id)} (.*)")
    return found[1], found[2], dict(field.split("=") for field in found[3].split())


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def total(server, name, **labels):
    return sum(each.value for each in samples(server) if each.name == name and labels.items() <= each.labels.items())


class TestARunningServer:
    def test_it_speaks_only_https_and_takes_routes_with_or_without_the_prefix(self, server):
        assert server.url.startswith("https://")
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health".replace("https", "http"))
        for route in ("/v1/models", "/llm/v1/models"):
            assert httpx.get(server.url + route).status_code == 401
            models = httpx.get(server.url + route, headers={"authorization": "Bearer first-key"}).json()["data"]
            assert [(model["id"], model["max_model_len"]) for model in models] == [("tiny", 32000), ("other", 32000)]
        assert "enable_auto_tool_choice has no effect" in server.log()

    def test_a_template_may_be_given_in_place_of_its_file(self, server):
        chat = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()
        assert chat == server.http.post("/tokenize", json={"prompt": "Hi!"}).json()

    def test_only_the_named_origins_pass_and_their_preflight_needs_no_key(self, server):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        for origin, status, allowed in ((ORIGIN, 200, ORIGIN), ("https://other.example", 400, None)):
            preflight = httpx.options(f"{server.url}/v1/completions", headers={"origin": origin, **asking})
            refusal = httpx.post(f"{server.url}/v1/completions", headers={"origin": origin})
            assert (preflight.status_code, refusal.status_code) == (status, 401)
            assert {reply.headers.get("access-control-allow-origin") for reply in (preflight, refusal)} == {allowed}

    def test_each_request_but_a_probe_has_one_line(self, server):
        probe = server.http.get("/llm/health").headers["x-request-id"]
        reply = server.http.post("/v1/completions", json=SHORT | {"n": 2})
        level, outcome, fields = logged(server, reply.headers["x-request-id"])
        assert (level, outcome, fields["finish"]) == ("INFO", "POST /v1/completions 200", "length")
        assert (int(fields["prompt_tokens"]), fields["generated_tokens"]) == (
            reply.json()["usage"]["prompt_tokens"],
            "10",
        )
        assert 0 <= float(fields["queue_s"]) <= float(fields["first_token_s"]) <= float(fields["total_s"])
        refusal = server.http.post("/v1/completions", json=SHORT | {"top_p": "secret"})
        _, outcome, fields = logged(server, refusal.headers["x-request-id"])
        assert (outcome, fields["field"]) == ("POST /v1/completions 400", "top_p")
        assert probe not in server.log() and server.log().count(reply.headers["x-request-id"]) == 1

    def test_an_id_is_echoed_and_neither_it_nor_a_path_can_forge_the_log(self, server):
        reply = server.http.get("/a%0Ab%20200", headers={"x-request-id": "%s finish=stop"})
        assert reply.headers["x-request-id"] == "%s finish=stop"
        assert logged(server, "%25s%20finish%3Dstop")[1] == "GET /a%0Ab%20200 404"
        for unfit in (b"\xff", b"a\tb", b"a" * 257):
            made = server.http.get("/v1/models", headers={"x-request-id": unfit}).headers["x-request-id"]
            assert re.fullmatch("[0-9a-f]{32}", made)

    def test_a_wait_for_the_one_slot_is_queue_time_and_leaving_is_an_abort(self, server):
        before = total(server, "paceline_request_queue_seconds_sum")
        with server.stream(**ENDLESS) as blocker:
            chunks = events(blocker)
            next(chunks)
            with server.stream(**SHORT) as waiter:
                server.await_metrics(requests_waiting=1)
                time.sleep(0.3)
                blocker.close()
                list(events(waiter))
        assert logged(server, blocker.headers["x-request-id"])[2]["finish"] == "abort"
        queue_s = float(logged(server, waiter.headers["x-request-id"])[2]["queue_s"])
        assert queue_s >= 0.3
        assert total(server, "paceline_request_queue_seconds_sum") - before == pytest.approx(queue_s, abs=0.001)
        assert total(server, "paceline_requests_finished_total", reason="abort") == 1

    def test_metrics_count_a_request_under_both_names(self, server):
        def read():
            return [
                total(server, "paceline_requests_finished_total", reason="length", model_name="tiny"),
                total(server, "vllm:request_success_total", finished_reason="length", model_name="tiny", engine="0"),
                total(server, "vllm:request_generation_tokens_sum"),
                total(server, "vllm:generation_tokens_total", engine="0"),
                total(server, "vllm:request_prompt_tokens_sum"),
                total(server, "vllm:e2e_request_latency_seconds_count"),
            ]

        server.await_idle()
        before = read()
        server.http.post("/v1/completions", json=SHORT | {"prompt": [1, 2, 3, 4], "n": 2})
        assert [now - then for now, then in zip(read(), before, strict=True)] == [2, 2, 10, 10, 4, 1]

    def test_token_rules_reach_the_driver(self, server):
        body = SHORT | {"allowed_token_ids": [70, 71], "return_token_ids": True}
        assert set(server.http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]) <= {70, 71}

    def test_the_dashboard_uses_only_names_and_labels_that_are_exported(self, server):
        exported = {each.name: {*each.labels, "instance"} for each in samples(server)}  # which Prometheus adds
        dashboard = json.loads(DASHBOARD.read_text())
        targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
        assert len(targets) > 20
        for target in targets:
            names = re.findall(r"(\w+)\{model_name=", target["expr"])
            grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"]))))
            assert names and all(grouped | {"model_name"} <= exported[name] for name in names), target
            assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= grouped, target
        name, label = re.findall(r"\w+", dashboard["templating"]["list"][1]["query"])[1:]
        assert label in exported[name]

    def test_rates_are_logged(self, server):
        def line():
            server.http.post("/v1/completions", json=SHORT)
            return re.search(r"INFO prompt_tokens_per_s=\S+ generated_tokens_per_s=(\S+)", server.log())

        assert float(wait_until(line, "a line of rates", 60)[1]) > 0


def test_rates_add_up_the_groups_and_an_idle_server_logs_none(caplog):
    idle = {"steps": 1, "prompt_tokens": 10, "prefix_hit_tokens": 0, "free_blocks": 8, "total_blocks": 8}
    busy = idle | {"steps": 2, "prompt_tokens": 50, "prefix_hit_tokens": 10, "free_blocks": 4, "running": 3}
    readings = [[idle, {}], [idle, {}], [busy, {}], [busy, busy]]
    with caplog.at_level(logging.INFO), pytest.raises(IndexError):
        asyncio.run(log_rates(lambda: readings.pop(0), interval_s=0.001))
    assert [message.split(" ", 2)[2] for message in caplog.messages] == [
        "running=3 waiting=0 kv_cache_usage=50.0% preemptions=0 prefix_hits=25.0%",
        "running=6 waiting=0 kv_cache_usage=50.0% preemptions=0 prefix_hits=20.0%",
    ]


def test_a_dashboard_sees_groups_that_still_load_and_the_first_error_of_a_kind():
    text = Dispatcher(ServerConfig(model="m", data_parallel_size=2)).metrics.render().decode()
    assert all(f'paceline_ready{{group="{group}",model_name="m"}} 0.0' in text for group in (0, 1))
    assert 'paceline_request_errors_total{model_name="m",status="500"} 0.0' in text


def test_what_workers_write_has_no_colour_codes_in_a_file():
    program = """
import sys
from ray._private.worker import print_worker_logs
from paceline.logs import start_logging
start_logging("INFO")
print_worker_logs({"pid": 7, "actor_name": "Rank", "lines": ["a warning"]}, sys.stdout)
"""
    env = {name: value for name, value in os.environ.items() if name != "RAY_COLOR_PREFIX"}
    written = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert written.stdout == "(Rank pid=7) a warning\n", written.stderr


@pytest.mark.parametrize("log_requests", [True, False])
def test_by_default_no_origin_passes_and_the_request_log_can_be_turned_off(caplog, log_requests):
    async def get():
        app = wrapped(json_response({}), ServerConfig(model="m", log_requests=log_requests), lambda: False)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.get("http://server/v1/models", headers={"origin": ORIGIN})

    with caplog.at_level(logging.INFO, "paceline"):
        assert set(asyncio.run(get()).headers) == {"content-length", "content-type", "x-request-id"}
    assert ("GET /v1/models 200" in caplog.text) == log_requests


def test_a_certificate_that_cannot_be_used_is_named(tmp_path):
    (path := tmp_path / "tls.pem").write_text("nothing")
    for name in (path, tmp_path / "missing.pem"):
        with pytest.raises(OSError, match=f"cannot serve HTTPS with ssl_certfile={name}"):
            HttpServer(json_response({}), ServerConfig(model="m", ssl_certfile=str(name)))


def test_a_client_needs_a_certificate_where_that_is_asked_for(pem_files):
    certificate, key = pem_files
    config = ServerConfig(
        model="m", ssl_certfile=certificate, ssl_keyfile=key, ssl_ca_certs=certificate, ssl_cert_reqs=2
    )
    stranger, known = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)

    async def call(listener):
        url = url_of(listener, "https")
        async with HttpServer(json_response({}), config).answering(listener):
            assert (await asyncio.to_thread(httpx.get, url, verify=known)).status_code == 200
            with pytest.raises(httpx.TransportError):
                await asyncio.to_thread(httpx.get, url, verify=stranger)

    with listen("127.0.0.1", 0) as listener:
        asyncio.run(call(listener))
