import json
import os
import re
import subprocess
import sys
import types
from dataclasses import replace

import psutil
import pytest
import torch

from paceline.commands import main
from paceline.device.chips import CHIPS
from paceline.hardware import doctor, probes
from paceline.hardware.cluster_doctor import check_gpu_count, differences
from paceline.hardware.diagnoses import diagnose
from paceline.hardware.findings import Finding, Gpu, NodeReport
from paceline.hardware.kernel_checks import KernelChecks
from paceline.hardware.machine import Machine, read_machine
from paceline.hardware.workloads import Mismatch, require_close
from paceline.worker.ops.experts import mix_experts
from paceline.worker.ops.norm import normalize
from tests.device_state import DEVICE, launcher
from tests.kernel_census import launched_kernels
from tests.ray_cluster import is_running, ray_cluster, wait_until

pytestmark = pytest.mark.slow


def gpus(*chips):
    return [Gpu(index, "a card", chip, 2**34, 64) for index, chip in enumerate(chips)]


HEALTHY = Machine(
    environ={},
    torch_version="2.13.0+rocm7.2",
    torch_target="hip",
    toolkit="7.2.4",
    torch_requirements=["filelock", 'triton-rocm==3.7.1; platform_system == "Linux"'],
    gpus=gpus("gfx942", "gfx942"),
    amd_chips={"gfx942"},
    has_nvidia_driver=False,
    kfd_exists=True,
    closed_devices={},
    amdsmi=2,
    triton_distributions={"triton-rocm": "3.7.1"},
    triton_backends=["amd", "nvidia"],
    missing_build_tools=[],
    shm_bytes=2**34,
    kernel_arguments=["iommu=pt"],
)
RYZEN = Gpu(1, "a processor's own", "gfx1036", 2**33, 1, integrated=True)
FINE_GRAIN = {"HSA_FORCE_FINE_GRAIN_PCIE": "1"}
RADEONS = {"gpus": gpus("gfx1201", "gfx1201"), "environ": FINE_GRAIN, "toolkit": "7.3.0"}
NVIDIA = {"amd_chips": set(), "kfd_exists": False, "has_nvidia_driver": True, "torch_target": "cuda", "toolkit": "12.8"}


def problems(**changes):
    return [each for each in diagnose(replace(HEALTHY, **changes)) if each.status in ("warning", "failure")]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        RADEONS,
        RADEONS | {"toolkit": "7.2.4", "gpus": gpus("gfx1201")},
        RADEONS | {"toolkit": "7.2.4", "gpus": gpus("gfx1100", "gfx1100")},
        RADEONS | {"toolkit": "10.0.0", "environ": {"NCCL_P2P_DISABLE": "1"}},
        NVIDIA | {"gpus": gpus("sm90", "sm90"), "amdsmi": "no such module"},
        {"toolkit": "7.2"},
        {"environ": {"ROCR_VISIBLE_DEVICES": "4,5", "HIP_VISIBLE_DEVICES": "0,1", "HSA_NO_SCRATCH_RECLAIM": "1"}},
        {"triton_distributions": {"triton": "3.6.0+rocm7.2.4"}, "torch_requirements": ["triton==3.6.0+rocm7.2.4"]},
    ],
)
def test_a_sound_machine_has_no_problem(changes):
    assert problems(**changes) == []


@pytest.mark.parametrize(
    ("changes", "status", "detail", "remedy"),
    [
        ({"gpus": [], "torch_target": "cuda"}, "failure", "has gfx942, but torch was built for cuda", "ROCm index"),
        ({"gpus": []}, "failure", "torch sees no GPU", "visibility"),
        (NVIDIA | {"gpus": [], "torch_target": "cpu"}, "failure", "NVIDIA's driver", "CUDA build"),
        ({"gpus": [], "kfd_exists": False}, "failure", "does not exist", "--device /dev/kfd"),
        ({"gpus": [], "closed_devices": {"/dev/kfd": 109}}, "failure", "no access to /dev/kfd", "group 109"),
        (
            {"environ": {"HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "1"}},
            "failure",
            "conflict",
            "one variable",
        ),
        ({"environ": {"HIP_VISIBLE_DEVICES": "0,1,2"}}, "failure", "list 3 GPUs", "that exist"),
        ({"environ": {"ROCR_VISIBLE_DEVICES": "4,5"}}, "warning", "ray start", "HIP_VISIBLE_DEVICES=0,1"),
        ({"amdsmi": "ModuleNotFoundError"}, "failure", "ModuleNotFoundError", "share/amd_smi"),
        ({"amdsmi": 0}, "failure", "counts 0 GPUs", "share/amd_smi"),
        ({"shm_bytes": 2**26}, "failure", "64 MiB", "--shm-size"),
        ({"triton_backends": "ImportError"}, "failure", "cannot be imported", "pip uninstall"),
        ({"triton_backends": ["nvidia"]}, "failure", "no backend", "pip uninstall"),
        ({"triton_distributions": {"triton": "3.7.1", "triton-rocm": "3.7.1"}}, "failure", "overwritten", "uninstall"),
        ({"triton_distributions": {"triton-rocm": "3.0.0rc1"}}, "failure", "older than", "pip uninstall"),
        ({"triton_distributions": {"triton": "3.7.1"}}, "warning", "built with triton-rocm 3.7.1", "pip uninstall"),
        ({"missing_build_tools": ["Python.h"]}, "failure", "Python.h", "python3-dev"),
        ({"gpus": gpus("gfx942", "gfx90a")}, "warning", "cannot span", "one kind"),
        ({"gpus": gpus("gfx1103")}, "warning", "not in the table", "paceline tune"),
        ({"environ": {"HSA_NO_SCRATCH_RECLAIM": "0"}}, "warning", "that gfx942 needs", "unset"),
        ({"environ": {"NCCL_P2P_DISABLE": "1"}}, "warning", "links", "unset"),
        ({"environ": {"HSA_OVERRIDE_GFX_VERSION": "9.4.2"}}, "warning", "pose", "unset"),
        ({"environ": {"PYTORCH_TUNABLEOP_ENABLED": "1"}}, "warning", "TunableOp", "TUNING=0"),
        ({"environ": {"TRITON_INTERPRET": "1"}}, "warning", "in Python", "unset"),
        ({"torch_version": "2.16.0+rocm10.1"}, "warning", "tested with torch 2.11 to", "in that range"),
        ({"triton_distributions": {"triton-rocm": "4.0.0"}}, "warning", "tested with triton 3.6 to", "in that range"),
        ({"gpus": [*gpus("gfx1201"), RYZEN]}, "warning", "passes over the integrated GPU", "HIP_VISIBLE_DEVICES"),
        (RADEONS | {"toolkit": "7.2.4"}, "warning", "deadlocks", "7.1.1"),
        (RADEONS | {"toolkit": "10.0.0"}, "warning", "host hangs", "NCCL_P2P_DISABLE=1"),
        (RADEONS | {"toolkit": "7.2.1", "gpus": gpus("gfx1100", "gfx1100")}, "warning", "collectives fail", "release"),
        (RADEONS | {"kernel_arguments": []}, "warning", "iommu=pt", "command line"),
        (RADEONS | {"environ": {}}, "warning", "host memory", "large BAR"),
    ],
)
def test_each_problem_is_named_with_its_remedy(changes, status, detail, remedy):
    found = problems(**changes)
    (finding,) = [each for each in found if detail in each.detail]
    assert finding.status == status
    assert remedy in finding.remedy
    assert all(each.remedy for each in found)


def test_an_integrated_gpu_beside_a_card_is_neither_probed_nor_judged(monkeypatch):
    found, probed = [*gpus("gfx1201"), RYZEN], []

    def run_probes(check, status, remedy, commands, *_):
        probed.extend(commands)
        return found if check == "devices" else []

    monkeypatch.setattr(doctor, "_run_probes", run_probes)
    assert doctor.examine(1).gpus == found
    assert {command[1] for command in probed[1:]} == {0}
    assert len(problems(gpus=found)) == 1


def test_the_machine_is_read_from_its_files(tmp_path, monkeypatch):
    node = tmp_path / "sys/class/kfd/kfd/topology/nodes/1"
    for folder in (node, tmp_path / "dev/dri", tmp_path / "proc"):
        folder.mkdir(parents=True)
    (node / "properties").write_text("gfx_target_version 110000\n")
    (tmp_path / "proc/cmdline").write_text("ro iommu=pt\n")
    (tmp_path / "dev/kfd").touch()
    (tmp_path / "dev/dri/renderD128").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: not str(path).endswith("kfd"))  # root may open anything
    calls = {"amdsmi_init": list, "amdsmi_shut_down": list, "amdsmi_get_processor_handles": lambda: [1, 2, 3]}
    monkeypatch.setitem(sys.modules, "amdsmi", types.SimpleNamespace(**calls))
    monkeypatch.setenv("CC", "no-such-compiler")
    machine = read_machine(tmp_path)
    assert (machine.amd_chips, machine.kfd_exists, machine.amdsmi) == ({"gfx1100"}, True, 3)
    assert machine.closed_devices == {"/dev/kfd": (tmp_path / "dev/kfd").stat().st_gid}
    assert (machine.kernel_arguments, machine.shm_bytes) == (["ro", "iommu=pt"], 0)
    assert "a C compiler" in machine.missing_build_tools
    assert "amd" in machine.triton_backends


def test_every_kernel_is_checked_and_passes():
    launch, launched = launcher(), set()
    run = launch.run
    launch.run = lambda kernel, *rest: (launched.add(kernel.fn.__name__), run(kernel, *rest))
    torch.manual_seed(0)
    for check in KernelChecks(launch, launch.chip.dtype, DEVICE).by_name().values():
        for actual, expected in check():
            require_close(actual, expected)
    assert launched == launched_kernels(CHIPS["gfx942"])


def test_a_wrong_kernel_is_named_and_the_others_still_run(monkeypatch):
    by_name = KernelChecks.by_name
    monkeypatch.setattr(
        KernelChecks, "by_name", lambda self: {key: by_name(self)[key] for key in ("normalize", "draft")}
    )
    monkeypatch.setattr(normalize, "triton_form", lambda launch, inputs, norm: inputs)
    wrong, right = [each for each in probes.kernels("0") if isinstance(each, Finding)][:2]
    assert (wrong.check, wrong.status, right.check, right.status) == (
        "kernel normalize",
        "failure",
        "kernel draft",
        "ok",
    )
    assert "off from the reference" in wrong.detail


def test_a_whole_model_passes_unless_a_late_layer_is_wrong(monkeypatch):
    assert [each.status for each in probes.model("0") if isinstance(each, Finding)] == ["ok"]
    monkeypatch.setattr(mix_experts, "triton_form", lambda *_: None)
    (finding,) = [each for each in probes.model("0") if isinstance(each, Finding)]
    assert (finding.check, finding.status) == ("whole model", "failure")
    assert "off from the reference" in finding.detail


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_one_small_wrong_row_is_a_mismatch(wrong):
    expected = torch.tensor([[9.0, 9.0], [1e-3, 1e-3]], dtype=torch.bfloat16)
    with pytest.raises(Mismatch):
        require_close(expected.index_fill(0, torch.tensor([1]), wrong), expected)


# Stands in for the probes, on a machine with two GPUs.
FAKE_PROBES = """
import json, os, sys, time
output, name, *arguments = sys.argv[1:]
def send(**message):
    with open(output, "a") as file:
        print(json.dumps(message), file=file)
if name == "machine":
    for index in range(2):
        send(type="gpu", index=index, name="a card", architecture="gfx1201", memory_bytes=1, compute_units=1)
elif name == "kernels":
    send(type="finding", check="kernel draft", status="ok", detail="")
    send(type="started", check="kernel sample")
    print("Memory access fault by GPU", flush=True)
    os.kill(os.getpid(), 9)
elif name == "all_reduce":
    time.sleep(600)
else:
    send(type="finding", check="whole model", status="ok", detail="")
"""


def test_a_crash_and_a_hang_become_findings(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_PROBES", ("-S", "-c", FAKE_PROBES))
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match="failed: all-reduce, kernel sample"):
        main(["doctor", "--json", "--timeout-s", "4"])
    report = json.loads(capsys.readouterr().out)
    passed, crashed, hung, last = report["nodes"][0]["findings"]
    assert (report["ok"], passed["status"], last["check"]) == (False, "ok", "whole model")
    assert "Memory access fault" in crashed["detail"]
    assert "did not finish within --timeout-s=4" in hung["detail"]
    assert "NCCL_P2P_DISABLE" in hung["remedy"]
    wait_until(lambda: not any(map(is_running, set(psutil.Process().children()) - before)), "the probes to end")


# The real trial on two CPU ranks, with two GPUs made up and the other probes left out.
ONE_SHOT_PROBES = """
import json, sys
output, name, *arguments = sys.argv[1:]
if name == "machine":
    gpu = dict(type="gpu", name="a card", architecture="gfx1201", memory_bytes=1, compute_units=1)
    with open(output, "a") as file:
        file.writelines(json.dumps(gpu | dict(index=index)) + "\\n" for index in range(2))
elif name == "one_shot":
    from paceline.hardware import probes
    from tests.fake_symmetric_memory import FakeSymmetricMemory
    join = probes._join
    probes._join = lambda *place: (join(*place), FakeSymmetricMemory(2048, FAULT).install())[0]
    probes._main(*sys.argv[1:])
"""


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the stand-in is for CPU ranks")
@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [(None, "ok", r"up to 4 KiB .* [\d.]+ / [\d.]+ at 8 KiB"), ("raises", "warning", "hipErrorInvalidValue")],
)
def test_symmetric_memory_is_timed_and_its_failure_is_only_a_warning(monkeypatch, fault, status, detail):
    monkeypatch.setattr(doctor, "_PROBES", ("-c", ONE_SHOT_PROBES.replace("FAULT", repr(fault))))
    findings = doctor.examine(timeout_s=60).findings
    assert {(each.check, each.status) for each in findings} == {("small all-reduces", status)}
    assert any(re.search(detail, each.detail) for each in findings)


def test_a_torch_that_cannot_be_imported_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libamdhip64.so is missing')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "HSA_XNACK": "1", "PACELINE_API_KEY": "hush", "HF_TOKEN": "hush"}
    result = subprocess.run([sys.executable, "-m", "paceline", "doctor"], env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert all(text in result.stdout for text in ("libamdhip64.so is missing", "remedy:", "HSA_XNACK=1", "python 3."))
    assert "hush" not in result.stdout


def test_nodes_are_compared_with_ray_and_with_each_other():
    first = NodeReport(host="a", versions={"torch": "2.10", "numpy": "1"}, gpus=gpus("gfx942"))
    other = NodeReport(host="b", versions={"torch": "2.13", "numpy": "2"}, gpus=gpus("gfx90a"))
    assert [check_gpu_count(first, count).status for count in (0, 1, 2)] == ["warning", "ok", "failure"]
    assert [each.detail for each in differences(other, first)] == [
        "torch is 2.13 here, and 2.10 on a",
        "one group cannot span gfx90a here and gfx942 on a",
    ]
    assert not list(differences(first, first))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it describes nodes with no GPU")
def test_each_node_of_a_cluster_is_examined():
    with ray_cluster(num_cpus=0, dashboard=False, env={"TRITON_INTERPRET": "0"}) as cluster:
        cluster.add_node(num_gpus=1, env={"TRITON_INTERPRET": "0", "HSA_XNACK": "1"})
        command = [sys.executable, "-m", "paceline", "doctor", "--json", "--address", cluster.address]
        env = {name: value for name, value in (os.environ | cluster.env).items() if name != "RAY_ADDRESS"}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "these checks failed: Ray" in result.stderr
    nodes = {"HSA_XNACK" in node["variables"]: node for node in json.loads(result.stdout)["nodes"]}
    head, worker = ({each["check"]: each["status"] for each in nodes[key]["findings"]} for key in (False, True))
    assert (head["Ray"], worker["Ray"]) == ("ok", "failure")  # the worker claims a GPU that it does not have
    assert head["all-reduce"] == worker["all-reduce"] == "ok"


@pytest.mark.gpu
def test_this_machine_passes(capsys):
    main(["doctor", "--json"])
    statuses = {each["check"]: each["status"] for each in json.loads(capsys.readouterr().out)["nodes"][0]["findings"]}
    assert statuses["graph capture"] == statuses["whole model"] == statuses["kernel decode attention"] == "ok"
