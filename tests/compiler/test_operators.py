"""Each family of operators, on every target, at its example dims and at others."""

import pytest
from compiling import FORMS, Traced, target_for
from operator_cases import CASES, make_arguments


@pytest.mark.needs("g++")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_matches_eager(name, request):
    function, *specs = CASES[name]
    examples = make_arguments(specs)
    traced = Traced(function, examples)
    others = [make_arguments(specs, sizes) for sizes in ("odd", "tiny")]
    # The baseline is one schedule for all operators, so outside a campaign a share of them stands for it.
    has_baselines = request.config.getoption("campaign") or name in list(CASES)[::4]
    for form in (form for form in FORMS if has_baselines or form.endswith("tuned")):
        kernel = traced.kernel(form)
        kernel.check(*examples)
        kernel.check(*examples, misaligned=True)
        for arguments in others:
            if traced.admits(*arguments):
                kernel.check(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(CASES)[::2])
def test_hip_source_runs_on_an_nvidia_card(name):
    function, *specs = CASES[name]
    examples = make_arguments(specs)
    for form in ("hip-baseline", "hip-tuned"):
        kernel = Traced(function, examples).kernel(form, arch=target_for("cuda").arch)
        assert kernel.target.execution == "native"
        kernel.check(*examples)
