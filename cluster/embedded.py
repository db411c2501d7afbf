"""A private Ray cluster on this machine, which listens on loopback, contacts nothing outside and leaves nothing behind.

It runs under a keeper, this module as a program, in a session of its own. The keeper ends that session when its owner
asks or is gone, so even `kill -9` is clean.
"""

import ctypes
import os
import secrets
import select
import shutil
import site
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paceline.cluster.processes import EXIT_TIMEOUT_S, end_session
from paceline.cluster.transport import private_folder
from paceline.cluster.visibility import variables_for_ray, visible_gpus
from paceline.errors import EngineError

EMBEDDED_RESOURCE = "paceline_embedded"  # marks a cluster that no node will join
REAL_HOME_VARIABLE = "PACELINE_REAL_HOME"
_NUM_CPUS = 1024  # nothing else runs here, so CPU ranks may outnumber the cores
_START_TIMEOUT_S = 300.0
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def embedded_cluster() -> Iterator[dict[str, str]]:
    """Yields the environment variables with which a process joins the cluster."""
    visible_gpus(os.environ)  # Ray would report a conflict obscurely
    env = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: one node, on loopback
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        **variables_for_ray(os.environ),
    }
    with ExitStack() as stack:
        folder = stack.enter_context(private_folder())
        # A head asks cloud metadata addresses where it runs unless its HOME holds this file.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        keeper_env = {
            "HOME": str(folder),
            REAL_HOME_VARIABLE: str(Path.home()),
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        }
        log = folder / "keeper.log"
        keeper = subprocess.Popen(
            [sys.executable, "-m", __name__, str(folder), str(os.getpid())],
            env=os.environ | env | keeper_env,
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(_dismiss, keeper)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not (folder / "address").exists():
            if keeper.poll() is not None or time.monotonic() > deadline:
                raise EngineError(f"the embedded Ray cluster did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.02)
        yield {"RAY_ADDRESS": (folder / "address").read_text(), **env}


def _dismiss(keeper: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        keeper.communicate(b"\n", EXIT_TIMEOUT_S)  # a forked copy of this process would hold off a mere end of file
    end_session(keeper.pid)  # in case the keeper itself was killed


def _keep(folder: Path, owner_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a container may have no init to collect orphans
    threading.Thread(target=_outlive, args=(folder, owner_pid), daemon=True).start()
    # Ray finds no AMD GPU without `amdsmi`, and counts GPUs that this build of torch cannot use. So torch counts,
    # in a process that ends before any worker starts.
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    with subprocess.Popen(count, stdout=subprocess.PIPE) as counter:
        import ray

        num_gpus = int(counter.communicate()[0].split()[-1])
    ray.init(
        "local",
        num_cpus=_NUM_CPUS,
        num_gpus=num_gpus,
        resources={EMBEDDED_RESOURCE: 1},
        object_store_memory=80 * 2**20,  # Ray's minimum: nothing is stored there
        include_dashboard=False,
        _temp_dir=str(folder),
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    )
    draft = folder / "address.part"
    draft.write_text(ray.get_runtime_context().gcs_address)
    draft.rename(folder / "address")
    threading.Event().wait()


def _outlive(folder: Path, owner_pid: int) -> None:
    while os.getppid() == owner_pid and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    end_session(os.getpid())
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), int(sys.argv[2]))
