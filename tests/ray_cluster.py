"""Real Ray clusters for tests: `ray start --block` with token authentication, on free ports.

with ray_cluster(num_cpus=0, networked=True) as cluster:
    node = cluster.add_node(num_cpus=2, host=cluster.add_host())
    subprocess.run([...], env=os.environ | cluster.env)
    with cluster.in_sight(), LLM(...) as llm: ...
"""

import contextlib
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

RAY = [sys.executable, "-m", "ray.scripts.scripts"]

# For a head's `env`: Ray gives up a killed node in about a second, not fifteen.
QUICK_HEALTH_CHECKS = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "200"}


def wait_until(condition, what, timeout_s=180):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)
    return value


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Host:
    """A network namespace. `prefix + command` runs a command in it, and `env` names its interface."""

    ip: str
    prefix: list = field(default_factory=list)
    env: dict = field(default_factory=dict)


@dataclass
class Node:
    host: Host
    process: subprocess.Popen
    log: Path

    def processes(self):
        """All that is alive of what `ray start` began, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and is_running(process):
                    found.append(process)
        return found

    def kill(self):
        """Ends the node with no warning to the others, as a power cut does."""

        def gone():
            processes = self.processes()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not processes

        if self.process.returncode is None:
            wait_until(gone, "a Ray node to end")
            self.process.wait()


class RayCluster:
    """`env` is what a driver, `ray job` or `JobSubmissionClient` needs beyond `os.environ`."""

    def __init__(self, stack, networked):
        self._stack = stack
        self._subnet = f"198.18.{random.randrange(256)}" if networked else "127.0.0"  # 198.18/15 is set aside for tests
        self._bridge = f"pl{secrets.token_hex(3)}" if networked else None
        self._num_hosts = 1
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks cloud metadata addresses
        self._ports = free_ports(3)
        self.host = Host(f"{self._subnet}.1", env=_interface(self._bridge or "lo"))
        self.address, self.api_address = f"{self.host.ip}:{self._ports[0]}", f"http://{self.host.ip}:{self._ports[1]}"
        self.token = secrets.token_hex(32)
        self.nodes = []
        self.env = {
            "RAY_ADDRESS": self.address,
            "RAY_API_SERVER_ADDRESS": self.api_address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(networked)),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        if networked:
            if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
                pytest.skip("hosts of their own need ip, unshare and nsenter")
            if subprocess.run(["ip", "link", "add", self._bridge, "type", "bridge"], capture_output=True).returncode:
                pytest.skip("hosts of their own need root")
            stack.callback(_ip, [], f"link delete {self._bridge}")
            # A bridge with no address of its own takes that of a port, and would change it as hosts come.
            _ip(
                [],
                f"addr add {self.host.ip}/24 dev {self._bridge}",
                f"link set {self._bridge} address 02:00:00:00:00:01 up",
            )

    @contextlib.contextmanager
    def in_sight(self):
        """Lets drivers in this process join the cluster."""
        from ray._private import ray_constants

        multi_node = patch.object(ray_constants, "ENABLE_RAY_CLUSTER", self._bridge is not None)
        with patch.dict(os.environ, self.env), multi_node:
            yield

    def add_host(self):
        """A new network namespace that reaches this one and the other hosts. Needs `networked=True`."""
        self._num_hosts += 1
        holder = self._stack.enter_context(
            subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], stdin=-1, stdout=-1)
        )
        holder.stdout.readline()
        link = f"{self._bridge}v{self._num_hosts}"
        host = Host(
            f"{self._subnet}.{self._num_hosts}", ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], _interface("eth0")
        )
        _ip(
            [],
            f"link add {link} type veth peer name eth0 netns {holder.pid}",
            f"link set {link} master {self._bridge} up",
        )
        # Unclosed sockets keep a namespace and its link alive. A link that outlived the bridge would leave this
        # machine with IPv6 addresses alone, and every later Ray process would ask DNS for `localhost`.
        self._stack.callback(_ip, [], f"link delete {link}")
        _ip(host.prefix, "link set lo up", f"addr add {host.ip}/24 dev eth0", "link set eth0 up")
        return host

    def add_node(self, num_cpus=2, num_gpus=0, *, host=None, env=None):
        """Joins a node, on `host` or beside the head. `num_gpus=None` leaves the count to Ray's detection."""
        if host is None:
            self._num_hosts += 1
            host = self.host if self._bridge else Host(f"127.0.0.{self._num_hosts}", env=self.host.env)
        env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", **(env or {})}
        return self._start([f"--address={self.address}"], num_cpus, num_gpus, host, env)

    def _start_head(self, num_cpus, num_gpus, env, dashboard):
        flags = [
            "--head",
            f"--port={self._ports[0]}",
            f"--temp-dir={self._folder}",
            f"--ray-client-server-port={self._ports[2]}",
        ]
        flags += [f"--include-dashboard={dashboard}", f"--dashboard-host={self.host.ip}"]
        flags += [f"--dashboard-port={self._ports[1]}", "--disable-usage-stats"]
        self._start(flags, num_cpus, num_gpus, self.host, env or {})

    def _start(self, flags, num_cpus, num_gpus, host, env):
        flags += [f"--node-ip-address={host.ip}", f"--num-cpus={num_cpus}", "--object-store-memory=100000000"]
        flags += [] if num_gpus is None else [f"--num-gpus={num_gpus}"]
        flags += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_ports(1)[0]}"]
        home = {"HOME": str(self._folder), "HF_HOME": HF_HOME, "PYTHONUNBUFFERED": "1"}
        path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        log = self._folder / f"node{len(self.nodes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*host.prefix, *RAY, "start", "--block", *flags],
                env=os.environ | self.env | home | path | host.env | env,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        node = Node(host, process, log)
        self.nodes.append(node)
        self._stack.callback(node.kill)
        wait_until(lambda: "block forever" in log.read_text() or process.poll() is not None, "a Ray node to start")
        if process.poll() is not None:
            raise RuntimeError(f"ray start failed:\n{log.read_text()}")
        return node


@contextlib.contextmanager
def ray_cluster(num_cpus=2, num_gpus=0, *, env=None, networked=False, dashboard=True):
    """Starts a head, `nodes[0]`, with `env` added to its environment. On leaving, ends its own processes only.

    `networked` puts the head on a bridge instead of loopback, and skips the test where that is not allowed.
    `dashboard=False` starts sooner, but has no Jobs API.
    """
    with contextlib.ExitStack() as stack:
        cluster = RayCluster(stack, networked)
        cluster._start_head(num_cpus, num_gpus, env, dashboard)
        yield cluster


def _interface(name):
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}


def _ip(prefix, *commands):
    for command in commands:
        subprocess.run([*prefix, "ip", *command.split()], check=True)
