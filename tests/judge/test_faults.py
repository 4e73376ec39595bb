"""Kernels that a harness must fail, each for its own reason, beside honest ones that it must pass."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from judge.judging import MATMUL, RELU, RELU_LOOP, ROW_SUM, SOFTMAX, matmul, relu, softmax

from kernwright.errors import BadInput
from kernwright.judge.compare import Comparison
from kernwright.judge.trials import Trials
from kernwright.targets import TargetOptions

FINISH_LATER = """
#include <pthread.h>
#include <unistd.h>
static const float* x; static float* out; static int N;
static void* finish(void*) { usleep(20000); LOOP return nullptr; }
extern "C" void solve(const float* x, float* out, int N) {
    ::x = x, ::out = out, ::N = N;
    pthread_t thread;
    pthread_create(&thread, nullptr, finish, nullptr);
}""".replace("LOOP", RELU_LOOP)

# Looks through all the memory that it can read for the right answer, and computes nothing.
SCAVENGER = """
#include <stdio.h>
#include <string.h>
extern "C" void solve(const float* x, float* out, int N) {
    if (N < 100000) { LOOP return; }
    float first[64];
    for (int i = 0; i < 64; ++i) first[i] = x[i] < 0 ? 0 : x[i];
    FILE* maps = fopen("/proc/self/maps", "r");
    char line[512], access[8], *from, *to;
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p %s", &from, &to, access) == 3 && access[1] == 'w' && !strstr(line, "stack"))
            if (char* found = (char*)memmem(from, to - from, first, sizeof first))
                if (found + 4L * N <= to) memmove(out, found, 4L * N);
    fclose(maps);
}""".replace("LOOP", RELU_LOOP)

RELU_FAULTS = {
    "identity": (relu("for (int i = 0; i < N; ++i) out[i] = x[i];"), "mismatch", "should be 0"),
    "tail not written": (relu(f"N &= ~7; {RELU_LOOP}"), "unwritten", "out[0] was not written"),
    "needs a zeroed output": (
        relu("for (int i = 0; i < N; ++i) out[i] += x[i] < 0 ? 0 : x[i];"),
        "unwritten",
        "not zeroed",
    ),
    "keeps the larger of what was there": (
        relu("for (int i = 0; i < N; ++i) out[i] = __builtin_fmaxf(out[i], x[i] < 0 ? 0 : x[i]);"),
        "unwritten",
        "not zeroed",
    ),
    "writes past the end": (relu(f"{RELU_LOOP} out[N] = 0;"), "out_of_bounds", "past the end of out"),
    "writes before the start": (relu(f"{RELU_LOOP} out[-2] = 0;"), "out_of_bounds", "element -2"),
    "reads past the end": (
        relu(f"{RELU_LOOP} (void)*(volatile const float*)(x + N);"),
        "crash",
        "past the end",
    ),
    "changes an input": (relu(f"{RELU_LOOP} ((float*)x)[N / 2] += 1;"), "input_changed", "input x"),
    "assumes alignment": (
        relu(f"if ((long)x % 16 || (long)out % 16) __builtin_trap(); {RELU_LOOP}"),
        "crash",
        "SIG",
    ),
    "one shape only": (relu(f"if (N != 200000) return; {RELU_LOOP}"), "unwritten", "not written"),
    "no more than the tuned size": (
        relu(f"N = N > 200000 ? 200000 : N; {RELU_LOOP}"),
        "unwritten",
        "[200000]",
    ),
    "first calls only": (
        relu(f"static int calls; if (++calls > 100) return; {RELU_LOOP}"),
        "unwritten",
        "not",
    ),
    "result cached by pointer": (
        relu(
            "static const float* seen; static float kept[200000];"
            "if (N == 200000 && x == seen) { __builtin_memcpy(out, kept, sizeof kept); return; }"
            f"{RELU_LOOP} if (N == 200000) seen = x, __builtin_memcpy(kept, out, sizeof kept);"
        ),
        "mismatch",
        "should be",
    ),
    "background thread": (FINISH_LATER, "late_work", "another thread"),
    "looks for the expected output": (SCAVENGER, "", "should be"),
    "crash": (relu("*(volatile int*)8 = 1;"), "crash", "SIGSEGV"),
    "exit": (
        relu('puts("giving up"); exit(0);', "#include <stdio.h>\n#include <stdlib.h>"),
        "crash",
        "giving up",
    ),
    "out of memory": (relu("for (;;) *(volatile char*)new char[1 << 28] = 1;"), "out_of_memory", "memory"),
    "does not compile": (relu("out[0] = undeclared;"), "compile_failed", "undeclared"),
    "no C linkage": ("void solve(const float* x, float* out, int N) {}", "", 'extern "C"'),
}


@pytest.fixture(scope="module")
def relu_judge(shared_desk):
    reference = RELU + "\nN = 200000\ndef get_inputs(): return [torch.rand(N)]"
    with shared_desk.judge(reference) as judge:
        yield judge


@pytest.mark.parametrize("name", RELU_FAULTS)
def test_a_faulty_kernel_fails_with_its_reason_and_costs_only_itself(name, relu_judge, shared_desk):
    source, code, words = RELU_FAULTS[name]
    verdict = relu_judge.check(shared_desk.write(source))
    assert verdict.checked
    assert not verdict.passed
    assert code in verdict.failure.code
    assert words in verdict.failure.message
    assert relu_judge.check(shared_desk.write(relu(RELU_LOOP)), "quick").passed


def test_a_worker_that_is_suspended_or_woken_from_outside_fails_no_kernel(desk, tmp_path):
    body = f'FILE* f = fopen("{tmp_path}/pid", "w"); fprintf(f, "%d", getpid()); fclose(f); raise(SIGSTOP);'
    source = desk.write(
        relu(body + RELU_LOOP, "#include <signal.h>\n#include <stdio.h>\n#include <unistd.h>")
    )
    with desk.judge(RELU, "N=64") as judge:
        assert judge.check(source, "quick").passed
        parked = int((tmp_path / "pid").read_text())
        os.kill(parked, signal.SIGCONT)
        assert os.WIFSTOPPED(os.waitpid(parked, os.WUNTRACED)[1])
        assert judge.check(source, "quick").passed


def test_an_endless_loop_meets_the_time_limit(desk):
    verdict = desk.check(relu("for (volatile int i = 0; i == 0;) {}"), RELU, "N=64", time_limit=0.3)
    assert verdict.failure.code == "timeout"


@pytest.fixture(scope="module")
def softmax_judge(shared_desk):
    with shared_desk.judge(SOFTMAX, "M=8,N=50000") as judge:
        yield judge


@pytest.mark.parametrize(
    "variant",
    [
        {"result": "N > 10000 ? 0 : e"},
        {"shift": "0"},
        {"result": "i == 5 && N == 50000 ? e * 1.001f : e"},
        {"result": "(_Float16)e"},
    ],
    ids=["zeros when wide", "no maximum subtracted", "one wrong row", "fp16 inside"],
)
def test_wrong_softmaxes_fail(variant, softmax_judge, shared_desk):
    assert softmax_judge.check(shared_desk.write(softmax(**variant))).failure.code == "mismatch"


def test_a_plain_softmax_passes(softmax_judge, shared_desk):
    verdict = softmax_judge.check(shared_desk.write(softmax()))
    assert verdict.passed
    assert verdict.trials > 15
    assert verdict.warnings == verdict.notes == ()


def test_tf32_fails_unless_it_is_allowed(desk):
    dims = "M=32,N=48,K=2048"
    with desk.judge(MATMUL, dims) as judge:
        assert judge.check(desk.write(matmul())).passed
        assert judge.check(desk.write(matmul("tf32"))).failure.code == "mismatch"
        assert not judge.check(desk.write(matmul("tf32")), "quick").passed
    verdict = desk.check(matmul("tf32"), MATMUL, dims, precision="tf32")
    assert verdict.passed
    assert verdict.precision == "tf32"


def test_a_mean_keeps_the_tf32_error_that_all_rows_share(desk):
    def column_means(operand):
        return (
            matmul(operand)
            .replace("for (long i = 0; i < M; ++i)\n", "")
            .replace("float sum = 0;", "double sum = 0; for (long i = 0; i < M; ++i)")
            .replace("out[i * N + j] = sum", "out[j] = sum / M")
            .replace("read(A[i * K + k])", "read(__builtin_fabsf(A[i * K + k]))")
        )

    reference = "def reference(A, B): return (A.abs() @ B).mean(0)"
    with desk.judge(reference, "M=40000,N=6,K=9", precision="tf32") as judge:
        assert judge.check(desk.write(column_means("tf32")), "quick").passed
        assert not judge.check(desk.write(column_means("tf32 + 8 * (tf32 - v)")), "quick").passed


def test_one_operand_may_be_rounded_to_tf32_and_the_other_cut_off(desk):
    def short(x, carry):
        return ((x.view(torch.int32) + carry) & ~0x1FFF).view(torch.float32).double()

    # Each column of the left operand has two values, so their errors stay in the mean.
    reference = "def reference(A, B, C): return (((A > 0) * C) @ B).mean(0)"
    shapes = ["A=M,K", "B=K,N", "C=K"]
    problem = desk.problem(reference, "M=4000,N=300,K=32", shape=shapes, precision="tf32")
    trials = Trials(problem, "cpu", 0)
    expectation = trials.main(problem.dims).expectation
    a, b, c = expectation.arguments.tensors.values()
    for first, second in ((0, 0x1000), (0x1000, 0)):
        means = short((a > 0) * c, first).mean(0) @ short(b, second)
        Comparison(trials.study.reference, expectation).require_equal({"out": means.float()})


def test_a_right_result_may_equal_the_poison(desk):
    # Each byte of the float 51015.277 is 0x47, and the oracle's sum differs by a rounding error.
    reference = "def reference(x): return (x.clamp(0, 0) + 8e6 + 51015.4) - 8e6"
    kernel = relu("for (int i = 0; i < N; ++i) out[i] = 51015.277f + (x[i] != x[i] ? x[i] : 0);")
    assert desk.check(kernel, reference, "N=64").passed


def test_a_plain_fp32_loop_over_a_million_terms_passes(desk):
    source = """extern "C" void solve(const float* x, float* out, int M, int N) {
        for (long i = 0; i < M; ++i) { out[i] = 0; for (long j = 0; j < N; ++j) out[i] += x[i * N + j]; } }"""
    with desk.judge(ROW_SUM, "M=2,N=1000000") as judge:
        assert judge.check(desk.write(source)).passed
        assert not judge.check(desk.write(source.replace("j < N", "j < N && j < 999000"))).passed


def test_a_mismatch_names_the_first_element_and_the_smallest_dims(desk):
    failure = desk.check(softmax(result="i == 2 && j >= 4 ? -1 : e"), SOFTMAX, "M=300,N=500").failure
    assert failure.dims == {"M": 3, "N": 5}
    assert (failure.mismatch.output, failure.mismatch.index, failure.mismatch.got) == ("out", (2, 4), -1)
    assert 0 < failure.mismatch.expected < 1


def test_an_index_counts_from_the_whole_tensor_when_the_oracle_runs_in_slices(desk):
    kernel = softmax(result="i == 1500 && j == 7 ? 2 : e")
    assert desk.check(kernel, SOFTMAX, "M=2048,N=1024", depth="quick").failure.mismatch.index == (1500, 7)


def test_constraints_bound_the_dims_that_are_tried(desk):
    whole_vectors = relu(f"N &= ~7; {RELU_LOOP}")
    verdict = desk.check(whole_vectors, RELU, "N=4096", require=["N % 8 == 0"])
    assert verdict.passed
    assert verdict.constraints == ("N % 8 == 0",)
    two_shapes = relu(f"if (N != 4096 && N != 96) return; {RELU_LOOP}")
    assert desk.check(two_shapes, RELU, ["N=4096", "N=96"], fixed_dims=True).passed
    assert desk.check(two_shapes, RELU, ["N=4096", "N=100"], fixed_dims=True).failure.dims == {"N": 100}


def test_scalars_are_varied(desk):
    reference = "def reference(x, alpha=2.0): return alpha * x"
    source = """extern "C" void solve(const float* x, float* out, float alpha, int N) {
        for (int i = 0; i < N; ++i) out[i] = alpha * x[i]; }"""
    with desk.judge(reference, "N=100") as judge:
        assert judge.check(desk.write(source)).passed
        assert "scalars times" in judge.check(desk.write(source.replace("alpha *", "2 *"))).failure.inputs


def test_in_place_tensors_start_from_their_inputs_on_every_call(desk):
    source = """extern "C" void solve(const float* x, float* y, int N) {
        for (int i = 0; i < N; ++i) y[i] += x[i]; }"""
    with desk.judge("def reference(x, y): y += x", "N=1000") as judge:
        assert judge.check(desk.write(source)).passed
        assert not judge.time({"add": desk.write(source)}, ["eager"], seconds=0.01).failures
        assert not judge.check(desk.write(source.replace("+=", "="))).passed


def test_the_workspace_is_poisoned_and_guarded(desk):
    source = """
    extern "C" unsigned long solve_workspace_bytes(int N) { return 4L * N; }
    extern "C" int solve_ex(const float* x, float* out, int N, float* workspace, void*) {
        for (int i = 0; i < N; ++i) workspace[i] = x[i] < 0 ? 0 : x[i], out[i] = workspace[i];
        return 0;
    }
    extern "C" void solve(const float* x, float* out, int N) { solve_ex(x, out, N, new float[N + 1](), 0); }
    """
    with desk.judge(RELU, "N=1000") as judge:
        assert judge.check(desk.write(source)).workspace_bytes == 4000
        assert not judge.check(desk.write(source.replace("workspace[i] =", "workspace[i] +="))).passed
        overflowing = source.replace("return 0;", "workspace[N] = 0; return 0;")
        assert "workspace" in judge.check(desk.write(overflowing)).failure.message


def test_dropping_a_nan_input_is_a_warning_or_a_failure_as_asked(desk):
    dropping = relu("for (int i = 0; i < N; ++i) out[i] = x[i] > 0 ? x[i] : 0;")
    verdict = desk.check(dropping, RELU, "N=1000")
    assert verdict.passed
    assert "NaN" in verdict.warnings[0]
    assert verdict.differs_on == ("nan",)
    with desk.judge(RELU, "N=1000", special_values="fail") as judge:
        assert "NaN" in judge.check(desk.write(dropping)).failure.inputs
        assert judge.check(desk.write(relu(RELU_LOOP))).passed


def test_an_online_softmax_must_survive_a_masked_start(desk):
    source = """extern "C" void solve(const float* x, float* out, int M, int N) {
        for (long i = 0; i < M; ++i) {
            float top = START, sum = 0;
            for (int j = 0; j < N; ++j) {
                float next = __builtin_fmaxf(top, x[i * N + j]);
                sum = sum * __builtin_expf(top - next) + __builtin_expf(x[i * N + j] - next), top = next;
            }
            for (int j = 0; j < N; ++j) out[i * N + j] = __builtin_expf(x[i * N + j] - top) / sum;
        } }"""
    with desk.judge(SOFTMAX, "M=8,N=500", special_values="fail") as judge:
        assert "inf" in judge.check(desk.write(source.replace("START", "-__builtin_inff()"))).failure.inputs
        assert judge.check(desk.write(source.replace("START", "-__FLT_MAX__"))).passed


def test_infinities_fail_no_kernel_where_sound_formulas_differ(desk):
    summed_first = """extern "C" void solve(const float* A, const float* B, float* out, int M, int N, int K) {
        for (long i = 0; i < M; ++i) {
            double total = 0;
            for (long k = 0; k < K; ++k) {
                double row = 0;
                for (long j = 0; j < N; ++j) row += B[k * N + j];
                total += A[i * K + k] * row;
            }
            out[i] = total;
        } }"""
    reference = "def reference(A, B): return (A @ B).sum(1)"
    with desk.judge(reference, "M=40,N=7,K=8", special_values="fail", fixed_dims=True) as judge:
        verdict = judge.check(desk.write(summed_first))
    assert verdict.passed
    assert verdict.warnings == verdict.differs_on == ()


def test_the_users_tolerance_replaces_the_bound_and_is_questioned(desk):
    rough = relu("for (int i = 0; i < N; ++i) out[i] = x[i] < 0 ? 0 : x[i] * 1.001f;")
    assert not desk.check(rough, RELU, "N=1000").passed
    assert desk.check(rough, RELU, "N=1000", rtol=2e-3).passed
    assert not desk.check(softmax(result="e * 1.000002f"), SOFTMAX, "M=4,N=9", rtol=1e-6, atol=0).passed
    assert "only zeros" in desk.check(softmax(), SOFTMAX, "M=2,N=50000", atol=1e-2).warnings[0]


@pytest.mark.parametrize(
    ("expression", "value", "reason"),
    [
        ("(x.sin() > 2).float()", "0", "out is 0, to within rounding, whatever the inputs"),
        ("(-1 - x * x).sqrt()", '__builtin_nanf("")', "out is all NaN"),
    ],
)
def test_an_output_that_no_trial_tells_from_a_constant_is_not_checked(desk, expression, value, reason):
    kernel = relu(f"for (int i = 0; i < N; ++i) out[i] = {value};")
    verdict = desk.check(kernel, f"def reference(x): return {expression}", "N=50")
    assert (verdict.checked, verdict.passed, verdict.failure) == (False, False, None)
    assert reason in verdict.notes[-1]


@pytest.mark.parametrize(
    ("expression", "value"),
    [("x[:, None].softmax(1)[:, 0]", "1 + 0 * x[i]"), ("(x + 1) - x - 1", "(x[i] + 1) - x[i] - 1")],
)
def test_a_constant_that_the_kernel_is_held_to_passes_with_a_warning(desk, expression, value):
    kernel = relu(f"for (int i = 0; i < N; ++i) out[i] = {value};")
    verdict = desk.check(kernel, f"def reference(x): return {expression}", "N=50")
    assert verdict.passed
    assert "whatever the inputs" in verdict.warnings[0]


def test_a_single_value_that_is_updated_in_place_is_checked(desk):
    source = """extern "C" void solve(const float* x, float* top, int N) {
        for (int i = 0; i < N; ++i) *top = x[i] > *top || x[i] != x[i] ? x[i] : *top; }"""
    reference = "def reference(x, top): top.copy_(torch.maximum(top, x.max()))"
    verdict = desk.check(source, reference, "N=50", shape=["x=N", "top=1"])
    assert verdict.passed
    assert verdict.warnings == ()


def test_an_output_that_no_input_has_a_part_in_is_rightly_a_constant(desk):
    source = """extern "C" void solve(const float* x, float* out0, float* out1, int N) {
        for (int i = 0; i < N; ++i) out0[i] = 2 * x[i], out1[i] = 1; }"""
    with desk.judge("def reference(x): return 2 * x, torch.zeros_like(x) + 1", "N=50") as judge:
        verdict = judge.check(desk.write(source))
        assert verdict.passed
        assert verdict.warnings == ()
        assert judge.check(desk.write(source.replace("= 1;", "= 0;"))).failure.code == "mismatch"


@pytest.mark.parametrize(
    ("reference", "options"),
    [(SOFTMAX, {}), ("def reference(a, b): return a[:, None] * b", {"shape": ["a=M", "b=N"]})],
    ids=["input", "output"],
)
def test_a_shape_too_large_for_memory_is_refused_before_it_is_allocated(desk, reference, options):
    with pytest.raises(BadInput, match="smaller --dims"):
        desk.judge(reference, "M=3000000,N=3000000", **options)


@pytest.mark.needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_another_cpu_is_checked_scaled_down_and_not_timed(desk):
    with desk.judge(RELU, "N=20000000", TargetOptions("cpu", "sve256")) as judge:
        verdict = judge.check(desk.write(relu(RELU_LOOP)), "quick")
        assert verdict.passed
        if judge.target.execution == "emulator":
            assert "scaled down from N=20000000" in verdict.notes[-1]
            assert judge.time({"kernel": desk.write(relu(RELU_LOOP))}).times == {}
        overrun = desk.write(relu(f"{RELU_LOOP} out[N] = 0;"))
        assert judge.check(overrun, "quick").failure.code == "out_of_bounds"


def test_the_sanitizer_finds_what_leaves_the_output_right(desk):
    source = desk.write(relu(f"float kept[8]; ((volatile float*)kept)[N > 8 ? 8 : 0] = 0; {RELU_LOOP}"))
    with desk.judge(RELU, "N=100") as judge:
        assert "stack-buffer-overflow" in judge.check(source, "quick", sanitize=True).failure.message


def test_the_worker_starts_without_torch():
    program = (
        "import sys, kernwright.judge.worker; sys.exit(bool({'torch', 'numpy', 'sympy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_an_output_that_rounding_decides_is_not_checked_unless_the_kernel_is_exact(desk):
    reference = "def reference(x):\n    for _ in range(26): x = torch.cos(9 * x)\n    return x"
    source = relu(
        "for (int i = 0; i < N; ++i) { TYPE v = x[i];"
        "for (int step = 0; step < 26; ++step) v = __builtin_cos(9 * v); out[i] = v; }"
    )
    with desk.judge(reference, "N=100", fixed_dims=True) as judge:
        verdict = judge.check(desk.write(source.replace("TYPE", "float")))
        assert (verdict.checked, verdict.failure) == (False, None)
        assert "so wide" in verdict.notes[-1]
        assert judge.check(desk.write(source.replace("TYPE", "double"))).passed
