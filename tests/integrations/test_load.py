"""`kernwright.load` serves only the module that the case was built from."""

import json
import shutil

import pytest
import torch
from commands import kernwright as command
from torch import nn
from torch.testing import assert_close

import kernwright

NORM = """
import torch
from torch import nn

class Model(nn.Module):
    gain = 2

    def __init__(self, eps=1e-5):
        super().__init__()
        self.norm, self.act, self.note = nn.BatchNorm1d(8, eps=eps), nn.ReLU(), "anything"

    def forward(self, x):
        return self.act(self.norm(x)) * self.gain

batch = 16

def get_inputs():
    return [torch.randn(batch, 8)]

def get_init_inputs():
    return []
"""
LINEAR = NORM.replace("nn.BatchNorm1d(8, eps=eps)", "nn.Linear(8, 8)")
X = torch.linspace(-2, 3, 40).view(5, 8)


def built(folder, text):
    (folder / "model.py").write_text(text)
    done = command(
        "build", folder / "model.py", "--target", "cpu", "--budget", 0, "--out-dir", folder / "case"
    )
    assert done.status == 0, done.stderr
    exec(text, names := {"__name__": "model"})
    return folder / "case", names["Model"]


@pytest.fixture(scope="module")
def norm(tmp_path_factory):
    return built(tmp_path_factory.mktemp("norm"), NORM)


def test_the_module_of_the_build_gives_eagers_result_and_statistics(norm):
    case, model = norm
    module, twin = model(), model()
    module.note = "which forward never reads"
    fast = kernwright.load(case, module)
    module.norm.bias, twin.norm.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))
    assert_close(fast(torch._neg_view(X)), twin(-X))
    with torch.autocast("cpu"):
        assert_close(fast(X), twin(X))
    assert_close(module.state_dict(), twin.state_dict())
    for function in (fast, twin):
        (function(X) * X).sum().backward()
    assert_close([p.grad for p in module.parameters()], [p.grad for p in twin.parameters()])
    assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.eval(), "is in eval mode, and model was built in training mode"),
        (lambda m: m.norm.eval(), "norm is in eval mode"),
        (lambda m: setattr(m.norm, "eps", 0.1), r"norm\.eps is 0\.1, and was 1e-05"),
        (lambda m: setattr(m, "gain", 3), "gain is 3, and was 2"),
        (lambda m: setattr(m, "act", nn.Tanh()), "act is a Tanh, and was a ReLU"),
        (lambda m: m.act.register_forward_hook(lambda *_: None), r"act\.hooks"),
    ],
)
def test_another_mode_or_setting_is_refused_at_the_load_and_later(norm, change, cause):
    case, model = norm
    fast = kernwright.load(case, module := model())
    fast(X)
    change(module)
    for attempt in (lambda: fast(X), lambda: kernwright.load(case, module)):
        with pytest.raises(kernwright.Error, match=cause):
            attempt()
    assert module.norm.num_batches_tracked == 1


def test_a_state_dict_does_not_say_that_statistics_may_be_overwritten(norm):
    with pytest.raises(kernwright.Error, match=r"overwrite norm\.running_mean"):
        kernwright.load(norm[0], norm[1]().state_dict())


def test_a_case_without_a_record_of_settings(norm, tmp_path):
    case, model = shutil.copytree(norm[0], tmp_path / "case"), norm[1]
    document = json.loads((case / "result.json").read_text())
    document["call"] = {key: document["call"][key] for key in ("parameters", "state", "used_after_writes")}
    (case / "result.json").write_text(json.dumps(document))
    with pytest.warns(UserWarning, match="no record of settings"):
        fast = kernwright.load(case, module := model())
    assert_close(fast(X), model()(X))
    module.eval()
    for attempt in (lambda: fast(X), lambda: kernwright.load(case, module.state_dict())):
        with pytest.raises(kernwright.Error, match="training mode"):
            attempt()


def test_a_mode_that_is_never_read_is_free_and_autocast_that_casts_is_not(tmp_path):
    case, model = built(tmp_path, LINEAR.replace("return self.act", "self.last = x\n        return self.act"))
    with pytest.warns(UserWarning, match="assigns last"):
        fast = kernwright.load(case, module := model().eval())
    assert_close(module(X), fast(X))
    with torch.autocast("cpu"), pytest.raises(kernwright.Error, match="Autocast"):
        fast(X)


AVERAGE = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        earlier, self.mean = self.mean, 0.5 * self.mean + 0.5 * x.mean(0)
        return x - self.mean, earlier

def get_inputs():
    return [torch.randn(5, 8)]
"""


def test_a_buffer_that_is_assigned_is_written(tmp_path):
    case, model = built(tmp_path, AVERAGE)
    fast, twin = kernwright.load(case, module := model()), model()
    for step in range(3):
        assert_close((fast(X + step), module.mean), (twin(X + step), twin.mean))


def test_other_state_that_is_carried_by_assignment_is_refused(tmp_path):
    case, model = built(tmp_path, AVERAGE.replace('register_buffer("mean", ', "mean = ("))
    with pytest.raises(kernwright.Unsupported, match="carries mean from call to call"):
        kernwright.load(case, model())
    done = command("build", tmp_path / "model.py", "--out-dir", tmp_path / "other", "--emit", "kernelbench")
    assert done.status == 2 and "carries mean" in done.stderr


ACTING = """
import torch

def shifted(x):
    return x + 1

class Model(torch.nn.Module):
    def __init__(self, act=lambda x: x.relu(), other=lambda x, k=2: x * k):
        super().__init__()
        self.weight, self.act, self.other = torch.nn.Parameter(torch.ones(8)), act, other
        self.tables = [torch.arange(8.0)]

    @torch.no_grad()
    def forward(self, x: torch.Tensor):
        return shifted(self.other(self.act(x * self.weight))) - self.tables[0]

rows = 4

def get_inputs():
    return [torch.randn(rows, 8)]
"""


@pytest.fixture(scope="module")
def acting(tmp_path_factory):
    return built(tmp_path_factory.mktemp("acting"), ACTING)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m, "act", lambda x: x.tanh()), r"act is `lambda x: x.tanh\(\)`, and was `.*relu"),
        (lambda m: setattr(m, "other", lambda x, k=3: x * k), r"other\.defaults is \[3\]"),
        (lambda m: setattr(m, "other", lambda x, k=2: x / k), "other is `lambda x, k: x / k`"),
        (lambda m: m.tables[0].add_(1), r"tables\.0 is a torch\.float32"),
        (lambda m: setattr(m, "tables", [torch.ones(8)]), r"tables\.0 is a torch\.float32"),
    ],
)
def test_another_function_or_constant_tensor_is_refused(acting, change, cause):
    case, model = acting
    fast = kernwright.load(case, module := model())
    module.act, module.tables = lambda x: x.relu(), [torch.arange(8.0)]
    assert_close(fast(X), module(X))
    change(module)
    for attempt in (lambda: fast(X), lambda: kernwright.load(case, module)):
        with pytest.raises(kernwright.Error, match=cause):
            attempt()


def test_a_class_is_compared_by_its_code_and_not_by_its_layout(acting):
    def module(old, new):
        exec(ACTING.replace(old, new), names := {"__name__": "elsewhere"})
        return names["Model"]()

    same = module("x: torch.Tensor):", 'x):\n        """Moved."""\n\n        # by a comment')
    assert_close(kernwright.load(acting[0], same)(X), same(X))
    for old, new, cause in [
        ("- self.tables", "+ self.tables", r"Model\.forward"),
        ("x + 1", "x + 2", "shifted"),
    ]:
        with pytest.raises(kernwright.Error, match=f"{cause}.* is other code"):
            kernwright.load(acting[0], module(old, new))
