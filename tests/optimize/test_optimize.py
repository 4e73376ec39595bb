import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import kernwright
from compiling import IN_A_CAMPAIGN
from judge.conftest import one_thread  # noqa: F401
from judge.judging import RELU, RELU_LOOP, relu

import kernwright as package
from kernwright.judge import Timing, Timings
from kernwright.optimize.ablation import switched_off
from kernwright.optimize.state import RunFolder
from kernwright.search import promotion

SCRIPTS = Path(package.__file__).parent / "skills" / "hygon-hip-kernel-optimizer" / "scripts"


def sleepy(microseconds):
    return relu(f"usleep({microseconds}); {RELU_LOOP}", "#include <unistd.h>")


GOOD = relu(
    f"if (!kAwake) usleep(3000); if (kWhole) {RELU_LOOP}",
    "#include <unistd.h>\nconstexpr bool kAwake = true;\n#define kWhole 1",
)
WRONG = relu("for (int i = 0; i < N; ++i) out[i] = x[i];")
CRASHING = relu("*(volatile int*)8 = 1;")


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(promotion, "_SECONDS", 0.02)


@pytest.fixture
def case(tmp_path):
    folder = tmp_path / "a case"
    folder.mkdir()
    (folder / "pause.h").write_text("#include <unistd.h>\n")
    (folder / "kernel.cpp").write_text(sleepy(3000).replace("<unistd.h>", '"pause.h"'))
    (folder / "ref.py").write_text(f"import torch\n{RELU}\n")
    return folder


def flags(case, iterations=1, branches=3, budget=0):
    files = ["--baseline", case / "kernel.cpp", "--ref", case / "ref.py", "--dims", '{"N": 1000}']
    return [*files, "--iterations", iterations, "--branches", branches, "--budget", budget, "--threads", 1]


def optimize(*arguments):
    done = kernwright("optimize", *arguments, "--json")
    assert done.status == 0, done.stderr
    return done.json


def propose(opened, **sources):
    for name, source in sources.items():
        Path(opened["branches_dir"], name, "kernel.cpp").write_text(source)


def test_the_loop_promotes_only_what_is_right_and_faster(case, tmp_path):
    run_dir = optimize("setup", *flags(case, iterations=2))["run_dir"]
    opened = optimize("open-iter", "--run-dir", run_dir, "--iter", 1)
    assert opened["branches"][0]["seed"].startswith("the compiler's")
    assert "Distance to the floor" in Path(opened["brief"]).read_text()
    propose(opened, b1=WRONG, b2=GOOD, b3=CRASHING)
    Path(opened["branches_dir"], "b1", "notes.txt").write_text("skips the | comparison")
    assert optimize("open-iter", "--run-dir", run_dir) == opened

    closed = optimize("close-iter", "--run-dir", run_dir, "--iter", 1)
    assert closed["status"] == "promoted"
    assert [branch["outcome"] for branch in closed["branches"]] == ["failed", "promoted", "failed"]
    propose(opened, b2=WRONG)
    assert Path(closed["best_file"]).read_text() == GOOD
    assert optimize("close-iter", "--run-dir", run_dir, "--iter", 1) == closed

    run_dir = case.rename(tmp_path / "moved") / Path(run_dir).relative_to(case)
    opened = optimize("open-iter", "--run-dir", run_dir, "--iter", 2)
    brief = Path(opened["brief"]).read_text()
    assert "skips the \\| comparison" in brief
    assert "SIGSEGV" in brief
    command = next(line for line in brief.splitlines() if "kernwright bench" in line)
    assert kernwright(*shlex.split(command)[1:], "--repeat", 1).status == 0
    propose(opened, b2=sleepy(1000))
    shutil.rmtree(Path(opened["branches_dir"], "b3"))
    closed = optimize("close-iter", "--run-dir", run_dir)
    assert closed["status"] == "kept"
    assert [branch["outcome"] for branch in closed["branches"]] == ["unchanged", "regressed", "missing"]
    assert "finalize" in kernwright("optimize", "open-iter", "--run-dir", run_dir).stderr

    summary = optimize("finalize", "--run-dir", run_dir)
    assert Path(summary["best_file"]).read_text() == GOOD
    findings = {each["name"]: each["finding"] for each in summary["ablation"]}
    assert findings["kAwake = false"] == "the method helps"
    assert findings["kWhole = 0"].startswith("shows nothing")
    assert summary["evidence"]["functions"]
    assert "kAwake" in Path(summary["report"]).read_text()


def test_an_untouched_seed_of_the_compilers_can_win_and_is_ablated_by_its_knobs(case):
    summary = optimize("run", *flags(case, branches=1, budget=0.5), "--agent", "true")
    assert "the compiler's" in summary["best_origin"]
    assert all(" off (" in each["name"] and each["slowdown"] for each in summary["ablation"])


def test_setup_refuses_a_wrong_baseline_and_never_chooses_the_iterations(case):
    asked = kernwright("optimize", "setup", *flags(case)[:6])
    assert (asked.status, "--iterations" in asked.stderr) == (2, True)
    assert kernwright("optimize", "setup", *flags(case), "--run-dir", case).status == 2
    (case / "kernel.cpp").write_text(WRONG)
    refused = kernwright("optimize", "setup", *flags(case))
    assert (refused.status, "repair order" in refused.stderr) == (1, True)
    assert not (case / "runs").exists()


def test_the_run_is_locked_and_its_files_are_pinned(case):
    ready = optimize("setup", *flags(case))
    opening = ["optimize", "open-iter", "--run-dir", ready["run_dir"]]
    with RunFolder(Path(ready["run_dir"])).locked():
        assert "Another command" in kernwright(*opening).stderr
    for path in (case / "ref.py", case / "kernel.cpp", Path(ready["best_file"])):
        text = path.read_text()
        path.write_text(text + "\n\n")
        refused = kernwright(*opening)
        assert (refused.status, f"{path} has changed" in refused.stderr) == (2, True)
        path.write_text(text)
    assert "not been opened" in kernwright("optimize", "close-iter", "--run-dir", ready["run_dir"]).stderr
    assert "holds no run" in kernwright("optimize", "finalize", "--run-dir", case).stderr
    Path(ready["run_dir"], "state.json").write_text('{"format": 1}')
    assert "damaged" in kernwright(*opening).stderr


# In its second iteration it writes a good kernel, and then kills the loop that started it, once.
AGENT = """
import os, pathlib, re, sys
number = int(re.search(r"# Iteration (\\d+)", sys.stdin.read())[1])
calls = pathlib.Path(__file__).with_name("calls")
calls.write_text((calls.read_text() if calls.exists() else "") + str(number))
if number == 1:
    pathlib.Path("b1/kernel.cpp").write_text({wrong!r})
    pathlib.Path("b2/kernel.cpp").write_text({crashing!r})
    sys.exit(3)
if calls.read_text() == "12":
    pathlib.Path("b1/kernel.cpp").write_text({good!r})
    pathlib.Path("b2/kernel.cpp").write_bytes(bytes(range(256)))
    os.kill(os.getppid(), 9)
"""


def test_an_agent_drives_the_loop_which_resumes_after_a_kill(case, monkeypatch):
    monkeypatch.chdir(case)
    Path("agent.py").write_text(AGENT.format(wrong=WRONG, crashing=CRASHING, good=relu(RELU_LOOP)))
    arguments = ["run", *flags(case, 2, 2), "--agent", f"exec {shlex.quote(sys.executable)} agent.py"]
    killed = subprocess.run([sys.executable, "-m", "kernwright", "optimize", *map(str, arguments)])
    assert killed.returncode == -9
    summary = optimize(*arguments)
    assert Path("calls").read_text() == "122"
    assert [each["status"] for each in summary["iterations"]] == ["all_failed", "promoted"]
    assert summary["iterations"][0]["agent"] == "ended with status 3"
    assert Path(summary["best_file"]).read_text() == relu(RELU_LOOP)


def test_a_step_that_is_cut_off_before_its_last_write_is_simply_done_again(case, monkeypatch):
    run_dir = optimize("setup", *flags(case, branches=1))["run_dir"]

    def interrupted(step):
        with monkeypatch.context() as patch:
            patch.setattr(RunFolder, "save", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            assert kernwright("optimize", step, "--run-dir", run_dir).status == 130

    interrupted("open-iter")
    Path(run_dir, "iter_001/branches/b1/kernel.cpp").write_text(GOOD)
    optimize("open-iter", "--run-dir", run_dir)
    interrupted("close-iter")
    assert Path(optimize("close-iter", "--run-dir", run_dir)["best_file"]).read_text() == GOOD


HIP_RELU = """
#include <hip/hip_runtime.h>
__global__ void relu(const float* x, float* out, int N) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < N) out[i] = x[i] < 0 ? 0 : x[i];
}
extern "C" void solve(const float* x, float* out, int N) { relu<<<(N + 255) / 256, 256>>>(x, out, N); }
"""


@IN_A_CAMPAIGN
def test_without_a_device_candidates_are_checked_and_none_is_promoted(case):
    (case / "kernel.hip").write_text(HIP_RELU)
    arguments = [str(word).replace("kernel.cpp", "kernel.hip") for word in flags(case, branches=1)[:-2]]
    script = [sys.executable, SCRIPTS / "orchestrate.py", "setup", *arguments, "--arch", "gfx906", "--json"]
    ready = json.loads(subprocess.run(script, capture_output=True, check=True).stdout)
    if ready["best"]:
        pytest.skip("this machine has the device")
    opened = optimize("open-iter", "--run-dir", ready["run_dir"])
    assert "64 threads" in Path(opened["brief"]).read_text()
    closed = optimize("close-iter", "--run-dir", ready["run_dir"])
    assert (closed["status"], closed["best_file"]) == ("not_timed", ready["best_file"])
    summary = optimize("finalize", "--run-dir", ready["run_dir"])
    assert (summary["status"], summary["speedup_vs_baseline"]) == ("baseline_kept", None)


@pytest.mark.gpu
def test_on_a_device_the_compilers_seed_beats_a_single_block(case):
    one_block = HIP_RELU.replace("hip/hip", "cuda").replace("(N + 255) / 256", "1")
    (case / "kernel.cu").write_text(one_block.replace("if (i < N)", "for (; i < N; i += 256)"))
    files = ["--baseline", case / "kernel.cu", "--ref", case / "ref.py", "--dims", "N=1000000"]
    summary = optimize("run", *files, "--iterations", 1, "--branches", 1, "--budget", 0, "--agent", "true")
    assert summary["status"] == "improved"
    assert any("sanitizer" in note.lower() for note in summary["correctness"]["notes"])


class ScriptedJudge:
    """Gives each kernel the time that `milliseconds(source, dims, race, round)` says."""

    def __init__(self, milliseconds, dim_sets=({"N": 1},)):
        self.problem = type("Problem", (), {"dim_sets": dim_sets})
        self._milliseconds = milliseconds
        self._races = 0

    def time(self, sources, dims, seconds, rounds):
        race, self._races = self._races // len(self.problem.dim_sets), self._races + 1
        return Timings(
            dims,
            {
                name: Timing(tuple((self._milliseconds(source, dims, race, n),) for n in range(rounds)))
                for name, source in sources.items()
            },
        )


@pytest.mark.parametrize(
    ("new_ms", "outcome"),
    [
        (lambda dims, race, number: 0.9, "promoted"),
        (lambda dims, race, number: 0.99, "no_gain"),
        (lambda dims, race, number: 1.0 if race else 0.8, "no_gain"),
        (lambda dims, race, number: 0.9 if number % 3 else 1.1, "no_gain"),
        (lambda dims, race, number: 0.5 if dims["N"] == 1 else 1.1, "regressed"),
    ],
    ids=["steady gain", "under the threshold", "lucky once", "unsteady", "one shape slower"],
)
def test_the_rule_of_promotion(new_ms, outcome):
    judge = ScriptedJudge(
        lambda source, *rest: new_ms(*rest) if source == "new" else 1.0, ({"N": 1}, {"N": 2})
    )
    assert promotion.contest(judge, "old", {"b1": "new"}, 0.02)["b1"].outcome == outcome


def test_switches_are_found_in_code_and_not_in_comments():
    variants = switched_off(
        "// constexpr bool kOld = true;\n#define UNROLL 4\n#define SQUARE(x) 1\n#define SIZE 64\n"
        'constexpr bool kFused = true;\nextern "C" void solve(int N) {\n#pragma omp parallel\n{}\n}\n'
    )
    assert list(variants) == ["UNROLL = 1", "kFused = false", "one thread"]
    assert "solve(int N) { omp_set_num_threads(1);" in variants["one thread"]


def test_a_candidate_that_drops_a_nan_is_promoted_only_for_inputs_declared_finite(case):
    dropping = relu("for (int i = 0; i < N; ++i) out[i] = x[i] > 0 ? x[i] : 0;")
    for domain, outcome in (([], "failed"), (["--domain", "finite"], "promoted")):
        run_dir = optimize("setup", *flags(case, branches=1), *domain)["run_dir"]
        opened = optimize("open-iter", "--run-dir", run_dir)
        propose(opened, b1=dropping)
        (branch,) = optimize("close-iter", "--run-dir", run_dir)["branches"]
        assert branch["outcome"] == outcome
        assert ("drops a NaN" in branch["detail"]) == (not domain)
    said = kernwright(
        "bench", opened["branches"][0]["file"], "--ref", case / "ref.py", "--N=1000", "--repeat", 1
    )
    assert "passed for finite inputs" in said.stdout
