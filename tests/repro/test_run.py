import json
import math
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from commands import kernwright

from kernwright.judge import Judge
from kernwright.judge.records import median_interval
from kernwright.repro.records import read_plan
from kernwright.repro.variants import stage
from kernwright.repro.verdict import outcome
from kernwright.repro.workloads import problem_of
from kernwright.targets import TargetOptions, resolve

EXAMPLES = Path(__file__).parents[2] / "examples/repro"

# A scaling whose time, workspace and error are set by switches, so that the verdicts are known.
KERNEL = """
#include <chrono>
#include <cstddef>
extern "C" size_t solve_workspace_bytes(int N) { return COPIES * sizeof(float) * N; }
extern "C" void solve(const float* x, float* out, int N) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(DELAY);
  while (N == 1000 && std::chrono::steady_clock::now() < end) {}
  for (int i = 0; i < N; ++i) out[i] = x[i] * FACTOR * (1 + NOISE * 0x1p-23f);
}
"""


def variant(**switches):
    return {
        "workload": "triple",
        "source": "scale",
        "switches": {"DELAY": 0, "COPIES": 0, "FACTOR": 3, "NOISE": 0} | switches,
    }


def claim(name, metric, threshold, variant="lean", baseline="heavy"):
    fields = {"id": name, "metric": metric, "threshold": threshold, "variant": variant, "baseline": baseline}
    return fields | {"shapes": [{"N": 1000}]}


def run(folder, claims, variants, **sections):
    (folder / "reference.py").write_text("def reference(x):\n    return x * 3\n")
    (folder / "scale.cpp").write_text(KERNEL)
    (folder / "wide.cpp").write_text(KERNEL.replace("float", "double"))
    workloads = {"triple": {"reference": "reference.py", "shapes": {"x": "N"}}}
    plan = {"workloads": workloads, "variants": {"lean": variant()} | variants, "claims": claims, **sections}
    (folder / "plan.yaml").write_text(yaml.safe_dump(plan))
    return kernwright("repro", "run", folder, "--target", "cpu", "--json")


def test_each_claim_gets_its_verdict_an_interval_and_a_plot(tmp_path):
    claims = [
        claim("faster", "time", 2),
        claim("backwards", "time", 2, "heavy", "lean"),
        claim("smaller", "memory", 4),
        claim("much-smaller", "memory", 4.1),
        claim("more-exact", "error", 2),
        claim("overhead", "memory", "24 kB", "heavy", "") | {"memory": "overhead"},
    ]
    ablations = [{"claim": "smaller", "variant": "heavy"}, {"claim": "backwards", "variant": "lean"}]
    finished = run(
        tmp_path,
        claims,
        {"heavy": variant(DELAY=2000, COPIES=6, NOISE=4)},
        ablations=ablations,
        mru={"passes_if": "faster"},
    )
    assert finished.status == 0, finished.stderr
    report = json.loads((tmp_path / "verdict.json").read_text())
    found = {result["claim"]: result for result in report["claims"]}
    verdicts = [result["verdict"] for result in report["claims"]]
    assert verdicts == ["reproduced", "refuted", "reproduced", "refuted", "reproduced", "reproduced"]
    assert found["overhead"]["measured"] == 24
    assert (found["smaller"]["measured"], report["mru"]) == (4, "passed")
    assert found["smaller"]["ablations"][0]["effect"] == "worse without"
    assert found["backwards"]["ablations"][0]["effect"] == "better without"
    for result in report["claims"]:
        assert result["interval"][0] <= result["measured"] <= result["interval"][1]
        assert "other hardware" in "".join(ElementTree.parse(tmp_path / result["plot"]).getroot().itertext())
    page = (tmp_path / "VERDICT.md").read_text()
    assert "backwards: refuted here" in page and page.startswith(
        "# Core holds, but perhaps on other hardware"
    )


def test_a_wrong_variant_is_never_timed(tmp_path):
    finished = run(tmp_path, [claim("faster", "time", 2, "wrong", "lean")], {"wrong": variant(FACTOR=2)})
    (result,) = finished.json["claims"]
    assert (finished.status, result["verdict"], result["measured"]) == (1, "inconclusive", None)
    assert [reading["variant"] for reading in result["readings"]] == ["lean"]
    assert "should be" in finished.json["variants"]["wrong"]["reason"]


def test_a_switch_that_the_source_never_reads_is_refused(tmp_path):
    finished = run(tmp_path, [claim("faster", "time", 2)], {"heavy": variant(DELAYS=5)})
    assert (finished.status, "variants.heavy.switches.DELAYS" in finished.stderr) == (2, True)


WIDE = {"source": "wide", "dtype": "float64"}


@pytest.mark.parametrize(
    ("departure", "aspect"),
    [(WIDE, "dtypes"), ({"dims": {"N": 2000}}, "shapes"), ({"layout": "blocked"}, "layouts")],
)
def test_unequal_variants_are_refused(tmp_path, departure, aspect):
    finished = run(tmp_path, [claim("faster", "time", 2)], {"heavy": variant(DELAY=2000) | departure})
    assert (finished.status, f"fairness.{aspect}" in finished.stderr) == (1, True)
    assert not (tmp_path / "verdict.json").exists()


@pytest.mark.parametrize(("gate", "status", "verdict"), [(1e-4, 0, "reproduced"), (1e-12, 1, "inconclusive")])
def test_a_dtype_under_test_runs_behind_its_accuracy_gate(tmp_path, gate, status, verdict):
    fairness = {"under_test": ["dtypes"], "accuracy_gate": gate}
    finished = run(
        tmp_path,
        [claim("faster", "time", 2)],
        {"heavy": variant(DELAY=2000) | WIDE, "lean": variant(NOISE=4)},
        fairness=fairness,
    )
    assert (finished.status, finished.json["claims"][0]["verdict"]) == (status, verdict)


def test_an_interval_that_spans_the_threshold_is_inconclusive():
    assert [outcome((1.2, 1.4), limit) for limit in (1.2, 1.3, 1.5)] == [
        "reproduced",
        "inconclusive",
        "refuted",
    ]
    assert median_interval([2.0] * 5, 0.05) == (0, math.inf)


def test_intervals_cover_the_median_of_skewed_times_as_often_as_stated():
    draw = random.Random(0)
    intervals = [median_interval([draw.lognormvariate(0, 1) for _ in range(15)], 0.05) for _ in range(2000)]
    assert 0.95 <= sum(low <= 1 <= high for low, high in intervals) / 2000 < 0.98


def test_init_writes_a_repository_that_runs_once_the_mru_is_filled_in(planned, edit_plan):
    edit_plan(planned, {"claims.0.shapes": [{"M": 8, "N": 100}], "claims.1": None, "ablations.3": None})
    edit_plan(planned, {"ablations.2": None, "ablations.1": None, "variants.no-fusion": None})
    edit_plan(planned, {"variants.triton": {"workload": "softmax", "source": "k.py", "switches": {"ON": 1}}})
    first = kernwright("repro", "init", planned, "--target", "cpu", "--json").json
    assert {"reference.py", "tests/test_variants.py", "environment.json"} <= set(first["written"])
    assert "kernels/weak.cpp is not written yet" in first["notes"][0]
    assert "def run(x, ON):" in (planned / "k.py").read_text()
    assert (planned / "ROADMAP.md").read_text().count("## Milestone") == 5

    edit_plan(planned, {"variants.triton": None})
    (planned / "reference.py").write_text("def reference(x):\n    return x.softmax(-1)\n")
    written = kernwright("repro", "init", planned, "--target", "cpu", "--json").json["written"]
    assert set(written) == {"kernels/weak.cpp", "kernels/mru.cpp"}

    stub = kernwright("repro", "run", planned, "--target", "cpu", "--json")
    assert (stub.status, stub.json["variants"]["weak"]["passed"]) == (1, True)
    assert "not written yet" in stub.json["variants"]["mru"]["reason"]
    assert [reading["variant"] for reading in stub.json["claims"][0]["readings"]] == ["weak", "strong"]

    start = (planned / "kernels/mru.cpp").read_text().replace("TODO(mru)", "")
    body = """{
      for (int row = 0; row < M; ++row, x += N, out += N) {
        double top = x[0], sum = 0;
        for (int i = 0; i < N; ++i) top = std::fmax(top, x[i]);
        for (int i = 0; i < N; ++i) sum += std::exp(x[i] - top);
        for (int i = 0; i < N; ++i) out[i] = std::exp(x[i] - top) / sum;
      }"""
    (planned / "kernels/mru.cpp").write_text(start.replace("{", body))
    assert kernwright("repro", "init", planned, "--target", "cpu", "--json").json["written"] == []
    assert kernwright("repro", "run", planned, "--target", "cpu", "--check-only").status == 0


def small_dims(dims):
    return dict(zip(dims, (3, 130), strict=True))


EVERYWHERE = ["online-softmax", "transpose", "flash-attention"]
ON_GPUS = ["flash-attention-3", "fp32-on-tensor-cores", "paged-attention"]


@pytest.fixture
def example(tmp_path, name):
    return Path(shutil.copytree(EXAMPLES / name, tmp_path / name))


@pytest.mark.parametrize("name", EVERYWHERE + ON_GPUS)
def test_an_examples_plan_passes_and_its_page_is_current(example, name):
    assert kernwright("repro", "check", example).status == 0
    assert (example / "PLAN.md").read_text() == (EXAMPLES / name / "PLAN.md").read_text()


@pytest.mark.parametrize("name", EVERYWHERE)
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.sampled
def test_an_examples_variants_are_right_at_small_dims(example, tmp_path, kind):
    plan, _ = read_plan(example / "plan.yaml")
    target = resolve(TargetOptions(target=kind))
    for name, variant in plan.variants.items():
        if variant.source:
            problem = problem_of(plan, variant, [small_dims(plan.claims[0].shapes[0])], example, tmp_path)
            with Judge(problem, target) as judge:
                verdict = judge.check(stage(name, variant, example / variant.file(kind), tmp_path), "quick")
            assert verdict.passed, f"{name}: {verdict.failure}"


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERYWHERE + ON_GPUS)
def test_an_examples_cuda_variants_are_right(example):
    finished = kernwright("repro", "run", example, "--target", "cuda", "--check-only")
    assert finished.status == 0, finished.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flash-attention-3"])
def test_the_hopper_kernels_meet_the_judges_own_bound_on_short_rows(example):
    text = (example / "plan.yaml").read_text().replace(", atol: 0.002, rtol: 0.002", "")
    plan = yaml.safe_load(text.replace("{B: 4, H: 16, S: 8448}", "{B: 2, H: 2, S: 512}"))
    plan["workloads"]["attention"]["require"] = "S <= 700"
    del plan["variants"]["flash-attention-2"], plan["claims"][3]
    (example / "plan.yaml").write_text(yaml.safe_dump(plan))
    finished = kernwright("repro", "run", example, "--target", "cuda", "--check-only", "--json")
    assert finished.status == 0, finished.stdout
    assert {found["correctness"]["depth"] for found in finished.json["variants"].values()} == {"reduced"}
