"""Starting, stopping and failing, with a tiny model."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from paceline import Client, SamplingParams
from tests.ray_cluster import is_running, wait_until
from tests.serving import ENDLESS, SERVE, SMOL, events, serving, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path)


def await_gone(processes):
    wait_until(lambda: not any(map(is_running, processes)), "every process to end")


def test_a_stop_lets_streams_finish_until_a_second_signal(model, tmp_path):
    (tmp_path / "key").write_text("from-a-file\n")
    (tmp_path / "template").write_text("{{ messages[0].content }}!")
    settings = {"api-key-file": "key", "chat-template": "template"}
    (tmp_path / "serve.yaml").write_text(
        "".join(f"{name}: {tmp_path / value}\n" for name, value in settings.items()) + "port: 1\ndrain_timeout_s: 600"
    )
    with serving(*model, f"--config={tmp_path / 'serve.yaml'}", "--log-level=warning", wait=False) as server:
        http = server.http
        http.headers["authorization"] = "Bearer from-a-file"
        assert [http.get(route).status_code for route in ("/health", "/ready", "/v1/models")] == [200, 503, 503]
        server.await_log("Ready to serve")
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        chat = http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()
        assert chat == http.post("/tokenize", json={"prompt": "Hi!"}).json()
        (driver,) = server.descendants()
        driver.suspend()  # so that both streams are open for certain when the signal comes
        with (
            server.stream(**ENDLESS | {"max_tokens": 50}, return_token_ids=True) as short,
            server.stream(**ENDLESS) as endless,
        ):
            driver.terminate()  # as `ray job stop` does
            server.process.terminate()
            server.await_log("Draining")
            driver.resume()
            assert [http.get(route).status_code for route in ("/health", "/ready")] == [200, 503]
            refusal = http.post("/v1/completions", json={"prompt": "a"})
            assert (refusal.status_code, refusal.headers["connection"]) == (503, "close")
            assert "connection" not in short.headers
            assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in events(short)) == 50
            server.process.send_signal(signal.SIGINT)
            assert "shut down" in list(events(endless))[-1]["error"]["message"]
        assert server.process.wait(60) == 0 and not is_running(driver)
        assert "WARNING POST /v1/completions 503" in server.log()
        assert "/tokenize" not in server.log() and "sdpa" not in server.log()  # the front end's info, and the driver's


def test_a_reader_that_has_stalled_holds_up_neither_others_nor_the_drain(model):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "n": 16})
    with serving(*model, "--drain-timeout-s=1") as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        stalled.connect(("127.0.0.1", httpx.URL(server.url).port))
        stalled.sendall(
            f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: server.metrics().get("generated_tokens_total", 0) > 6000, "more than a socket holds")
        reply = server.http.post("/v1/completions", json=ENDLESS | {"max_tokens": 5})
        assert reply.json()["usage"]["completion_tokens"] == 5
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()


def test_a_driver_that_dies_or_freezes_is_replaced_and_its_streams_resume(model):
    def drivers():
        return [each for each in server.descendants() if "paceline.server.driver_process" in each.cmdline()]

    body = {"prompt": "Once", "seed": 1, "n": 2, "max_tokens": 400, "echo": True, "logprobs": 0}
    body |= {"structured_outputs": {"regex": "(a[0-9]b){3000}"}, "stop_token_ids": [2], "return_token_ids": True}
    with serving(*model, "--step-timeout-s=4", "--max-restarts=2") as server:
        expected = server.http.post("/v1/completions", json=body).json()["choices"]
        tokens, faults = [[], []], [psutil.Process.suspend, psutil.Process.kill]
        with server.stream(**body) as stream:
            for chunk in events(stream):
                (choice,) = chunk["choices"]
                tokens[choice["index"]] += choice["token_ids"]
                if (
                    faults
                    and server.metrics()["restarts_total"] == 2 - len(faults)
                    and server.metrics()["requests_running"]
                ):
                    faults.pop()(driver := drivers()[0])
                    wait_until(lambda: server.http.get("/ready").status_code == 503, "the server to notice")
                    wait_until(lambda: server.http.get("/ready").status_code == 200, "a new driver")
                    assert not is_running(driver)
        assert tokens == [choice["token_ids"] for choice in expected] and not faults
        assert "killed by signal 9" in server.log() and "s (step_timeout_s=4)" in server.log()
        server.await_metrics(restarts_total=2, generated_tokens_total=4 * 400)

        with server.stream(**ENDLESS) as stream:
            drivers()[0].kill()
            assert "max_restarts=2" in list(events(stream))[-1]["error"]["message"]
        assert server.process.wait(60) == 1
        assert "paceline: error: gave up after max_restarts=2: the driver process was killed" in server.log()


def test_the_checkpoints_defaults_fill_bodies_and_calls_but_no_sampling_params(model, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    with serving(*model) as server, Client(server.url) as client:
        choices = server.http.post("/v1/completions", json={"prompt": "a", "n": 8}).json()["choices"]
        assert len({choice["text"] for choice in choices}) == 1 and "top_k=1" in server.log()
        for params, num_distinct in [(None, 1), (SamplingParams(), 8)]:
            assert len({result.outputs[0].text for result in client.generate(["a"] * 8, params)}) == num_distinct


def test_a_stop_while_loading_is_clean(model):
    with serving(*model, "--host=0.0.0.0", wait=False) as server:
        children = wait_until(server.descendants, "the driver process")
        server.process.terminate()
        assert server.process.wait(60) == 0 and not any(map(is_running, children))
        assert "WARNING No API key" in server.log() and "Traceback" not in server.log()


def test_the_driver_does_not_outlive_the_front_end(model):
    with serving(*model) as server:
        (driver,) = server.descendants()
        server.process.kill()
        await_gone([driver])


def test_a_driver_stops_quietly_even_if_it_is_told_to_within_a_finalizer(tmp_path):
    program = """if True:
    import sys, time
    from paceline.server import driver_process

    class Garbage:
        def __del__(self):
            print(flush=True)
            time.sleep(60)

    driver_process.Driver = lambda *_, **__: (Garbage() is None) or time.sleep(60)
    driver_process.main(sys.argv[1], "20", "")
    """
    with subprocess.Popen(
        [sys.executable, "-c", program, f"ipc://{tmp_path}/l"], stdin=-1, stdout=-1, stderr=-1
    ) as child:
        child.stdin.write(b'{"model": "m"}\n')
        child.stdin.flush()
        child.stdout.readline()
        assert child.communicate()[1] == b"" and child.returncode == 0


def test_a_start_that_fails_names_the_cause(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([], "give a MODEL"),
            (["m", f"--port={taken.getsockname()[1]}"], "cannot listen on 127.0.0.1"),
            (["m", f"--api-key-file={tmp_path / 'absent'}"], "absent"),
            ([str(tmp_path), "--port=0"], "config.json"),
            ([SMOL, "--port=0", f"--tokenizer={tmp_path / 'absent'}"], "cannot load the tokenizer from"),
        ]:
            result = subprocess.run([*SERVE, *arguments], capture_output=True, text=True)
            assert result.returncode == 1 and "Traceback" not in result.stderr
            assert message in result.stderr.partition("paceline: error: ")[2]


def test_two_groups_share_the_work_and_cover_for_each_other_until_restarts_run_out(model):
    def complete(prompt, **fields):
        reply = server.http.post("/v1/completions", json=ENDLESS | {"prompt": prompt, "max_tokens": 8, **fields})
        return reply.raise_for_status().json()

    with serving(*model, "--data-parallel-size=2", "--max-restarts=1") as server:
        first, second = complete(["Same", "Same"])["choices"]
        assert first["text"] != second["text"]  # each is its group's first request, so their seeds must differ
        assert [server.metrics()["generated_tokens_total", group] for group in (0, 1)] == [8, 8]
        prefix = list(range(100, 356))
        cached = [complete([*prefix, last])["usage"]["prompt_tokens_details"]["cached_tokens"] for last in range(4)]
        assert cached == [0, 256, 256, 256]

        # The drivers got the vocabulary at start-up: to load it now, they would import torch and pause every stream.
        assert complete("a", stop_token_ids=[2], structured_outputs={"regex": "7"})["choices"][0]["text"] == "7"
        drivers = [each for each in server.descendants() if "paceline.server.driver_process" in each.cmdline()]
        assert [any("libtorch" in area.path for area in each.memory_maps()) for each in drivers] == [False, False]

        victim, survivor = server.workers()
        victim.kill()
        server.await_metrics(ready=1)
        assert server.http.get("/ready").status_code == 200
        assert complete(["a", "b"])["usage"]["completion_tokens"] == 16
        server.await_metrics(ready=2, restarts_total=1)

        processes = server.descendants()
        with server.stream(**ENDLESS | {"prompt": ["a", "b"]}) as stream:  # one prompt on each group
            (replacement,) = set(server.workers()) - {survivor}
            replacement.kill()
            error = list(events(stream))[-1]["error"]
        assert error["type"] == "server_error" and "max_restarts=1" in error["message"]
        assert server.process.wait(60) == 1
        await_gone(processes)


def test_bodies_that_stall_are_bounded_in_time_and_room_and_a_slow_grammar_ends_with_its_client(model):
    def upload(size, sent):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)))
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (size, sent))
        return connection

    def readers():
        return [each for each in server.descendants() if "paceline.grammar.checker" in each.cmdline()]

    small = {"prompt": "a", "max_tokens": 1}
    with serving(*model, "--max-body-bytes=1000000", "--body-timeout-s=3") as server, contextlib.ExitStack() as stack:
        stalled = [upload(1_000_000, b" " * 999_999) for _ in range(20)]
        assert server.http.post("/v1/completions", json=small).status_code == 200
        statuses = [each.recv(12)[-3:] for each in stalled]
        assert set(statuses) == {b"408", b"429"} and statuses.count(b"408") <= 17
        assert server.http.post("/v1/completions", json=small | {"user": " " * 900_000}).status_code == 200

        schema = {"patternProperties": {f"^a{n}x": {"type": "string"} for n in range(3000)}}
        body = json.dumps(small | {"structured_outputs": {"json": schema}}).encode()
        waiting = upload(len(body), body)
        (reader,) = wait_until(readers, "the grammar to be read")
        waiting.close()
        seconds = [0]
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_until(
                lambda: seconds.append(sum(reader.cpu_times()[:2])) or not is_running(reader), "the reader to end"
            )
        assert max(seconds) < 2  # its own limit is 3
        assert server.metrics()["disconnects_total"] == 1 and server.metrics()["request_errors_total"] == 20


def test_a_short_soak(model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script = Path(__file__).parents[1] / "benchmarks" / "serving_soak.py"
    flags = ["--streams=16", "--kills=1", "--requests-per-phase=16"]
    report = json.loads(subprocess.check_output([sys.executable, script, *flags, "--", *model]))
    assert report["ready_statuses_in_recovery"] == [503]
    assert report["restarts"] == 1 and report["completed"] > 0 and report["disconnected"] > 0
    assert (report["wrong"], report["failed"], report["kv_cache_usage_at_end"]) == (0, 0, 0)
