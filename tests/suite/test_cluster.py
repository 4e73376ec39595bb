import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import kernwright
from compiling import IN_A_CAMPAIGN
from suite.ray_cluster import SETTINGS, ray_cluster
from suite.ray_hosts import inside, ip, ray_hosts

from kernwright.case import CaseFolder
from kernwright.problem.options import ProblemOptions
from kernwright.search.tuning import Effort
from kernwright.suite.cluster import devices_of
from kernwright.suite.parcels import pack
from kernwright.suite.records import Job
from kernwright.targets import TargetOptions

# The first time that it is read, it says where, and waits to be killed.
VICTIM = """
import json, os, pathlib, time, torch
mark = pathlib.Path({mark!r})
if not mark.exists():
    draft = mark.with_suffix(".draft")
    draft.write_text(json.dumps([os.getpid(), os.getppid(), __file__]))
    draft.rename(mark)
    time.sleep(600)
def reference(x):
    return x.relu()
"""


# On the host whose network has a mark, it says so and waits.
STALLING = """
import os, pathlib, time
mark = pathlib.Path({marks!r}, str(os.stat("/proc/self/ns/net").st_ino))
if mark.exists():
    mark.write_text("here")
    time.sleep(600)
def reference(x):
    return {body}
"""


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def await_victim(mark, driver):
    while not mark.exists():
        assert driver.poll() is None, driver.communicate()
        time.sleep(0.1)
    return json.loads(mark.read_text())


@IN_A_CAMPAIGN
def test_a_cluster_loses_a_node_and_a_worker_but_no_problem_and_resumes(tmp_path):
    if importlib.util.find_spec("ray") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("ray is not installed")
    refs, out = tmp_path / "my réfs", tmp_path / "out"
    refs.mkdir()
    (refs / "_helper.py").write_text("def twice(x):\n    return x + x\n")
    (refs / "1_node.py").write_text(VICTIM.format(mark=str(tmp_path / "node")))
    (refs / "2_twice.py").write_text("from _helper import twice\ndef reference(x):\n    return twice(x)\n")
    (refs / "3_worker.py").write_text(VICTIM.format(mark=str(tmp_path / "worker")))
    (refs / "4_mode.py").write_text("def reference(x):\n    return x.mode()[0]\n")
    (out / "2_twice").mkdir(parents=True)
    (out / "2_twice" / "best.cpp").write_text("// mine\n")

    with ray_cluster("1,0", "1,0") as (address, environment):
        command = [sys.executable, "-m", "kernwright", "suite", refs, "--ray", address, "--out-dir", out]
        command += ["--dims", "N=512", "--skip-baselines", "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
        with subprocess.Popen(command, **pipes) as driver:
            try:
                _, station, file = await_victim(tmp_path / "node", driver)
                raylet = parent_of(station)
                assert Path(f"/proc/{raylet}/comm").read_text() == "raylet\n"
                os.kill(raylet, signal.SIGKILL)
                os.kill(await_victim(tmp_path / "worker", driver)[0], signal.SIGKILL)
                stdout, stderr = driver.communicate(timeout=300)
            finally:
                driver.kill()
        again = subprocess.run([*command, "--only", "[123]_*"], **pipes, check=False, timeout=300)

    suite = json.loads(stdout)
    assert [p["status"] for p in suite["problems"]] == ["passed"] * 3 + ["unsupported"], stderr
    assert "Lost " in stderr and "3_worker was killed" in stderr
    assert not Path(file).is_relative_to(tmp_path)
    assert "4_mode.py:2" in suite["problems"][3]["message"]
    machines = {machine["name"]: machine["environment"] for machine in suite["machines"]}
    for problem in suite["problems"][:3]:
        case = CaseFolder(out / problem["name"])
        result = json.loads((case.path / "result.json").read_text())
        assert result["environment"] == machines[problem["machine"]]
        assert result["environment"]["hardware"]["threads"] == 1
        assert result["timing_ms"] == problem["timing_ms"] and problem["speedup"] > 0
        assert case.is_ours(case.path / result["source"])
        analysis = json.loads((case.path / "ref_analysis.json").read_text())
        assert (case.path / analysis["ref_file_from_here"]).samefile(refs / f"{problem['name']}.py")
    assert (out / "2_twice" / "best.cpp").read_text() == "// mine\n"
    assert (out / "2_twice" / "_helper.py").read_bytes() == (refs / "_helper.py").read_bytes()

    assert again.returncode == 0 and "Building" not in again.stderr
    assert json.loads(again.stdout)["problems"] == suite["problems"][:3]


@IN_A_CAMPAIGN
@pytest.mark.needs("ip", "nsenter", "unshare")
@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_one_of_three_hosts_falls_silent_and_no_verdict_changes(tmp_path):
    pytest.importorskip("ray")
    refs, marks = tmp_path / "refs", tmp_path / "marks"
    refs.mkdir()
    marks.mkdir()
    bodies = ["x.relu()", "x.softmax(0)", "x.cumsum(0)", "x.mode()[0]", "x.amax()", "x.sin()"]
    for number, body in enumerate(bodies):
        (refs / f"{number}.py").write_text(STALLING.format(marks=str(marks), body=body))
    flags = "--dims", "N=512", "--target", "cpu", "--skip-baselines", "--check-only", "--json"
    with ray_hosts(3, SETTINGS) as (address, environment, (head, _, victim)):
        network = Path(f"/proc/{victim.pid}/ns/net").stat().st_ino
        (marks / str(network)).touch()
        suite = (
            sys.executable,
            "-m",
            "kernwright",
            "suite",
            refs,
            "--ray",
            address,
            "--out-dir",
            tmp_path / "out",
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
        with subprocess.Popen(inside(head, *suite, *flags), **pipes) as driver:
            try:
                while not (marks / str(network)).read_text():
                    assert driver.poll() is None, driver.communicate()
                    time.sleep(0.1)
                # With its cable out, no connection is even reset.
                ip(head, "link set to2 down")
                os.killpg(victim.pid, signal.SIGKILL)
                stdout, stderr = driver.communicate(timeout=500)
            finally:
                driver.kill()
    here = kernwright("suite", refs, "--out-dir", tmp_path / "here", *flags).json
    there = json.loads(stdout)
    assert "Lost " in stderr
    assert [(p["name"], p["status"]) for p in there["problems"]] == [
        (p["name"], p["status"]) for p in here["problems"]
    ]
    assert [p["status"] for p in there["problems"]].count("passed") == 5
    assert len(there["machines"]) == 2
    assert len(list(tmp_path.glob("out/*/best.cpp"))) == 5


def test_a_device_is_one_gpu_or_a_whole_node():
    def node(name, is_alive=True, **resources):
        return {"NodeID": name, "Alive": is_alive, "Resources": resources}

    nodes = [node("head"), node("a", CPU=16.0, GPU=2.0), node("b", CPU=4.0), node("c", False, CPU=4, GPU=1)]
    assert [(d.name, d.cores) for d in devices_of(nodes, wants_gpus=True)] == [("a/0", 8), ("a/1", 8)]
    assert [(d.name, d.cores) for d in devices_of(nodes, wants_gpus=False)] == [("a", 16), ("b", 4)]


def test_a_parcel_holds_what_the_reference_mentions_and_nothing_else(tmp_path):
    files = {
        "ref.py": "import first, torch\nWEIGHTS, OUTSIDE, ODD = 'data/w.pt', '../private.txt', 'a\\0'",
        "first.py": "from package.inner import f",
        "package/__init__.py": "",
        "package/inner.py": "import first",
        "data/w.pt": "1",
    }
    for name, text in (files | {"other.py": "", "data/other.pt": "", "../private.txt": ""}).items():
        (tmp_path / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "refs" / name).write_text(text)
    job = Job("ref", tmp_path / "refs/ref.py", tmp_path / "case", ProblemOptions(), TargetOptions(), Effort())
    assert pack(job).sources == {name: text.encode() for name, text in files.items()}


def test_a_wrong_address_is_refused_at_once(tmp_path):
    (tmp_path / "ref.py").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for flags, status, message in [
            (["--ray", "local"], 2, "HOST:PORT"),
            (["--ray", ""], 2, "HOST:PORT"),
            (["--ray", "auto", "--gpu", 1], 2, "Leave out"),
            (["--ray", f"127.0.0.1:{closed.getsockname()[1]}"], 3, "Nothing answers"),
        ]:
            done = kernwright("suite", tmp_path, "--out-dir", tmp_path / "out", *flags)
            assert done.status == status and message in done.stderr
    assert not (tmp_path / "out").exists()
