"""The command from start to end: hipcc compiles each port, and the emulator runs it beside its original."""

import json
import shutil
from pathlib import Path

import pytest
from commands import kernwright
from compiling import IN_A_CAMPAIGN
from targets.sshd import ssh_host, sshd  # noqa: F401

from kernwright.errors import MissingTool

pytestmark = pytest.mark.needs("hipcc")

SOURCES = Path(__file__).parent / "sources"


def port(folder, source, *flags):
    return kernwright("port", SOURCES / source, "--out-dir", folder / "out", "--json", *flags)


def reference(folder, text):
    (folder / "mine.py").write_text(text)
    return folder / "mine.py"


def test_a_kernel_for_32_lanes_is_repaired_and_its_case_can_move(tmp_path):
    done = port(tmp_path, "row_sums.cu", "--dims", "M=40,N=70")
    assert (done.status, done.json["status"]) == (0, "verified")
    case = (tmp_path / "out").rename(tmp_path / "moved")
    manifest = json.loads((case / "cuda_to_hip_manifest.json").read_text())
    assert all(mapping["evidence"] for mapping in manifest["mappings"])
    assert {"warp_size", "launch_bounds"} <= {hazard["kind"] for hazard in manifest["hazards"]}
    assert "__shfl_xor_sync" in (case / "hipify_report.md").read_text()
    assert (case / "kernel_original.cu").read_bytes() == (SOURCES / "row_sums.cu").read_bytes()
    # The same source, merely renamed, fails against the ref.py that the port wrote.
    text = (case / "kernel.hip").read_text().replace("kw_ballot_sync(0xffffffff,", "__ballot(")
    (case / "naive.hip").write_text(text)
    naive = kernwright("bench", case / "naive.hip", "--ref", case / "ref.py", "--json")
    assert (naive.status, naive.json["correctness"]["passed"]) == (1, False)


def test_a_launcher_is_matched_with_a_reference(tmp_path):
    flags = ("--launcher", "matmul", "--dims", "M=9,N=12,K=20", "--ref")
    done = port(tmp_path, "launchers.cu", *flags, reference(tmp_path, "def f(a, b): return a @ b"))
    assert done.json["status"] == "verified"
    assert [step["passed"] for step in done.json["proof"]] == [True, True, True]
    wrong = port(tmp_path, "launchers.cu", *flags, reference(tmp_path, "def f(a, b): return (a @ b).relu()"))
    assert (wrong.status, wrong.json["status"]) == (1, "compiled")


def test_a_bare_kernel_gets_its_lengths_constraints_and_alignment(tmp_path):
    flags = ("--launcher", "scale4", "--grid", "(n / 4 + 63) / 64", "--block", "64", "--dims", "N=512")
    assert port(tmp_path, "launchers.cu", *flags).json["status"] == "verified"
    manifest = json.loads((tmp_path / "out/baseline_manifest.json").read_text())
    assert manifest["constraints"] == ["N % 4 == 0"]
    assert [parameter["name"] for parameter in manifest["signature"]] == ["in_", "y", "alpha", "N"]


def test_a_length_that_depends_on_the_data_must_be_stated(tmp_path):
    flags = ("--launcher", "gather", "--grid", "B", "--block", "32", "--dims")
    unknown = port(tmp_path, "launchers.cu", *flags, "B=6,D=5")
    assert unknown.json["status"] == "compiled"
    assert "--shape table=" in unknown.json["proof"][-1]["message"]


@IN_A_CAMPAIGN
def test_a_pytorch_extension_gets_as_far_as_optimize_setup(tmp_path, monkeypatch):
    done = port(tmp_path, "extension.cu", "--dims", "M=8,N=100")
    assert done.json["status"] == "verified"
    ported = (tmp_path / "out/hip/extension.hip").read_text()
    assert "c10/hip/HIPException.h" in ported and "C10_WARP_SIZE" not in ported
    monkeypatch.chdir(tmp_path / "out")
    setup = kernwright(*done.json["next_command"].replace("COUNT", "1").split()[1:])
    assert setup.status == 0, setup.stderr


def test_an_extension_on_the_stable_abi(tmp_path):
    done = port(tmp_path, "stable.cu", "--dims", "M=3,N=70", "--shape", "out=M,64", "-D", "USE_CUDA")
    assert done.json["status"] == "verified" and all(step["passed"] for step in done.json["proof"])


def test_sums_by_atomics_are_compared_in_one_order(tmp_path):
    assert "in the same order" in port(tmp_path, "atomics.cu").json["proof"][-1]["message"]
    assert port(tmp_path, "atomics.cu", "-D", "BROKEN").json["status"] == "compiled"


def test_a_program_is_judged_by_its_memory(tmp_path):
    assert port(tmp_path, "program.cu").json["status"] == "verified"
    broken = port(tmp_path, "program.cu", "-D", "BROKEN")
    assert (broken.status, broken.json["status"]) == (1, "compiled")
    assert "differs at byte 28" in broken.json["proof"][-1]["message"]


@pytest.mark.needs("ssh", "sshd")
def test_an_unknown_name_stops_a_port_with_the_remote_toolkit(tmp_path, ssh_host):  # noqa: F811
    (tmp_path / "a b;.cu").write_text(
        "void f() {\n  cudaTeleport();\n#if 0\n  cudaSkipped();\n#endif\n  cudaFree(0); }"
    )
    done = port(tmp_path, tmp_path / "a b;.cu", "--on", ssh_host)
    assert (done.status, done.json["status"]) == (1, "converted")
    assert [(item["symbol"], item["line"]) for item in done.json["unresolved"]] == [("cudaTeleport", 2)]
    assert "hip_runtime_api.h:" in done.json["mappings"][0]["evidence"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--launcher", "matmull"], "Did you mean matmul?"),
        (["--launcher", "scale4"], "--grid"),
        (["--launcher", "scale4", "--grid", "1); abort(", "--block", "1"], "not an integer expression"),
        (["--launcher", "matmul", "--dims", "M=4"], "takes m, k, n"),
        (["--ref", "mine.py"], "--launcher"),
        (["--target", "cpu"], "--target hip"),
        (["--kb", "absent"], "does not exist"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, flags, message):
    done = port(tmp_path, "launchers.cu", *flags)
    assert done.status == 2
    assert message in done.stdout + done.stderr
    assert not (tmp_path / "out").exists()


def test_originals_are_never_overwritten(tmp_path):
    shutil.copy(SOURCES / "launchers.cu", tmp_path / "util.cuh")
    (tmp_path / "main.cu").write_text('#include "util.cuh"\n')
    done = kernwright("port", tmp_path / "main.cu", "--out-dir", tmp_path, "--force")
    assert done.status == 2
    assert (tmp_path / "util.cuh").read_bytes() == (SOURCES / "launchers.cu").read_bytes()


def test_without_hipcc_a_port_is_converted_and_still_run(tmp_path, monkeypatch):
    def absent(name, remote):
        raise MissingTool("There is no hipcc.")

    monkeypatch.setattr("kernwright.port.workflow.gpu_compiler", absent)
    done = port(tmp_path, "program.cu")
    assert (done.status, done.json["status"]) == (0, "converted")
    assert [step["passed"] for step in done.json["proof"]] == [None, True]
