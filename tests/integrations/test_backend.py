import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends import DEVICES, assert_no_trouble, assert_trains_alike, compiled, fresh, fused, kernels, left
from torch import nn
from torch.testing import assert_close

import kernwright
from kernwright.compiler.frontend.operators import OPERATORS
from kernwright.integrations import checking
from kernwright.integrations.backend import builder

__all__ = ["fresh"]


def gate(x, y):
    return torch.sigmoid(x) * y


@pytest.mark.parametrize("device", DEVICES)
def test_equal_subgraphs_share_a_kernel_and_the_rest_is_reported(device, caplog):
    def model(x, y):
        for _ in range(3):
            x = torch.fft.irfft(torch.fft.rfft(gate(x, y)))
        return x

    x, y = torch.randn(2, 6, 8, device=device)
    with caplog.at_level(logging.WARNING, "kernwright"):
        assert_close(compiled(model)(x, y), model(x, y))
    assert [(kernel.operators, kernel.places) for kernel in kernels()] == [(("sigmoid", "mul"), 3)]
    assert "solve_ex" in kernels()[0].source.read_text()
    assert left()["_fft_r2c"].places == 3
    assert "_fft_r2c" in caplog.text and "complex64 is not covered" in caplog.text
    assert "test_backend.py:" in caplog.text


def test_an_uncovered_operator_does_not_take_its_neighbours_with_it():
    def model(x, y):
        return torch.special.bessel_j0(gate(x, y))

    x, y = torch.randn(2, 6, 8)
    assert_close(compiled(model)(x, y), model(x, y))
    assert fused() == {"sigmoid", "mul"}
    assert "not covered" in left()["special_bessel_j0"].reason


def test_a_kernel_that_fails_its_check_never_runs(monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(OPERATORS, "sigmoid", lambda site, x: x)
    monkeypatch.setattr(builder, "cache_folder", lambda: tmp_path)
    x, y = torch.randn(2, 6, 8)
    assert torch.equal(compiled(gate)(x, y), gate(x, y))
    assert not kernels()
    assert "failed the check" in left()["sigmoid"].reason
    assert "failed the check" in caplog.text


def test_the_callers_precision_is_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setattr(builder, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(checking, "cache_folder", lambda: tmp_path)
    torch.set_float32_matmul_precision("medium")
    try:
        compiled(gate)(*torch.randn(2, 6, 8))
        assert kernels() and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_process_finds_the_back_end_and_its_kernels():
    x, y = torch.randn(2, 6, 8)
    compiled(gate)(x, y)
    script = """
import torch
x, y = torch.randn(2, 6, 8)
def gate(x, y): return torch.sigmoid(x) * y
fast = torch.compile(gate, backend="kernwright", options={"verbose": True})
torch.testing.assert_close(fast(x, y), gate(x, y))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "2 of 2 operators in 1 kernel, 1 from the cache" in done.stderr


@pytest.mark.parametrize("device", DEVICES)
def test_one_kernel_serves_dynamic_shapes(device):
    def model(x):
        rows = x.flatten(0, 1)[:, 1:]
        return rows.softmax(-1).view(x.shape[0], x.shape[1], -1) * x.shape[0]

    fast = compiled(model, dynamic=True)
    for shape in [(3, 5, 7), (4, 2, 130), (2, 9, 33)]:
        x = torch.randn(shape, device=device)
        assert_close(fast(x), model(x))
    assert len(kernels()) == 1 and "_softmax" in fused()
    assert_no_trouble()


def test_sizes_outside_a_kernels_constraints_run_in_pytorch():
    def model(x):
        return nn.functional.adaptive_avg_pool2d(x.exp(), x.shape[-1] // 2)

    fast = compiled(model, dynamic=True)
    for side in (6, 10):
        x = torch.randn(3, side, side)
        assert_close(fast(x), model(x))
    (report,) = kernwright.backend_reports()
    assert list(report.refused_calls) == [report.kernels[0].name]


@pytest.mark.parametrize("device", DEVICES)
def test_results_have_eagers_strides_whatever_the_inputs_are(device):
    x, y = torch.randn(2, 8, 6, device=device)
    wide = torch.randn(6, 16, device=device)
    fast = compiled(gate, dynamic=False)
    for first, second in [(x.T, y.T), (wide[:, ::2], wide[0, :8].expand(6, 8))]:
        result, expected = fast(first, second), gate(first, second)
        assert_close(result, expected, check_stride=True)
        assert result._base is None
    assert len(kernels()) == 2


def test_writes_and_aliases_are_as_in_eager():
    def model(x, y, counter):
        x.copy_(gate(x, y))
        counter += 1
        total = x + y
        return x[0], total, total.T

    for is_aliased in (False, True):
        seen = []
        for function in (model, compiled(model)):
            torch.manual_seed(0)
            x, counter = torch.randn(6, 8), torch.zeros(())
            row, total, turned = function(x, x if is_aliased else torch.randn(6, 8), counter)
            row.add_(5)
            turned.mul_(2)
            seen.append((x, counter, total))
        assert_close(*seen)
    assert "sigmoid" in fused()


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_that_is_added_later_runs(register):
    model, x = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False), torch.randn(2, 4)
    fast = compiled(model)
    first = fast(x)
    for part in (model[0], model):
        handle = getattr(part, register)(lambda module, given, result=None: -given[0])
        assert_close(fast(x), model(x))
        handle.remove()
        assert_close(fast(x), first)
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_an_index_out_of_range_raises():
    table = torch.randn(10, 8)
    fast = compiled(lambda ids: nn.functional.embedding(ids + 2, table).tanh())
    assert_close(fast(torch.tensor([0, 7, 3])), table[[2, 9, 5]].tanh())
    assert "embedding" in fused()
    with pytest.raises(IndexError):
        fast(torch.tensor([0, 8, 3]))


@pytest.mark.parametrize("device", DEVICES)
def test_training_matches_with_dropout_left_to_pytorch(device):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.5))
    assert_trains_alike(model.to(device), torch.randn(5, 8, device=device))
    assert [report.kind for report in kernwright.backend_reports()] == ["forward", "backward"]
    assert {"native_layer_norm", "native_layer_norm_backward", "gelu_backward"} <= fused()
    assert "random" in left()["native_dropout"].reason


def test_convolutions_train_channels_last_and_update_their_statistics():
    layers = [nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(4)]
    model = nn.Sequential(*layers[:2], nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), *layers[2:])
    x = torch.randn(2, 4, 9, 7)
    assert_trains_alike(model, x)
    assert all(parameter.grad.is_contiguous() for parameter in model.parameters())
    assert "[2, 9, 7, 4]" in kernels()[0].source.read_text()


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_decides_the_types(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Softmax(-1)).to(device)
    x = torch.randn(5, 8, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert_close(compiled(model)(x), model(x), atol=1e-2, rtol=2e-2)
    assert "silu" in fused()


def test_products_run_where_the_option_says():
    model, x = nn.Linear(24, 40), torch.randn(9, 24)
    with torch.inference_mode():
        assert_close(compiled(model, options={"products": "kernwright"})(x), model(x))
        assert fused() == {"addmm"}
        assert_close(compiled(model)(x), model(x))
    assert left()["addmm"].reason == "too small to repay a kernel"


@pytest.mark.parametrize("taps", [1, 3])
def test_only_convolutions_that_winograd_serves_are_kept_from_channels_last(taps):
    model = nn.Sequential(*(nn.Conv2d(4, 4, taps) for _ in range(3)))
    x = torch.randn(2, 4, 9, 9)
    with torch.no_grad():
        assert_close(compiled(model)(x), model(x), check_stride=True)
    assert ("channels-last" in left()["convolution"].reason) == (taps == 1)


def test_a_large_product_runs_where_it_was_measured_to_be_faster(monkeypatch, tmp_path):
    x, y = torch.randn(2, 170, 170)
    race = builder._speed
    for factor in (1e-9, 1e9):
        torch.compiler.reset()
        monkeypatch.setattr(builder, "_speed", lambda *given, factor=factor: factor * race(*given))
        monkeypatch.setattr(builder, "cache_folder", lambda factor=factor: tmp_path / str(factor))
        assert_close(compiled(lambda x, y: x @ y)(x, y), x @ y, atol=1e-4, rtol=1e-4)
    slower, faster = kernwright.backend_reports()
    assert not slower.kernels and "measured" in slower.left[0].reason
    assert not faster.left and "Measured" in faster.kernels[0].notes[-1]


@pytest.mark.parametrize(
    "settings", [{"mode": "fast"}, {"options": {"bugdet": 1}}, {"options": {"budget": -1}}]
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(Exception, match=r"no mode 'fast'|no option 'bugdet'|budget is -1"):
        compiled(gate, **settings)(torch.ones(2), torch.ones(2))


@pytest.mark.parametrize("device", DEVICES)
def test_threads_share_a_compiled_function(device):
    fast, inputs = compiled(gate), torch.randn(64, 2, 6, 8, device=device)
    fast(*inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: fast(*pair), inputs))
    assert_close(torch.stack(results), gate(inputs[:, 0], inputs[:, 1]))
    assert kernels()


@pytest.mark.gpu
def test_kernels_follow_the_current_stream_and_can_be_captured():
    fast, (x, y) = compiled(gate), torch.randn(2, 512, 1024, device="cuda")
    fast(x, y)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.add_(1)
        result = fast(x, y)
    torch.cuda.synchronize()
    assert_close(result, gate(x, y))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(x, y)
    x.normal_()
    graph.replay()
    assert_close(result, gate(x, y))
    assert len(kernels()) == 1


def tiny(name, layers):
    import transformers

    tokens = torch.randint(50, (2, 6))
    if name == "gpt2":
        sizes = {"n_embd": 16, "n_head": 2, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, **sizes)), [tokens]
    if name == "bert":
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 50}
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes), False)
        return model, [tokens, (torch.arange(6) < torch.tensor([[6], [4]])).long()]
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[layers], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config), [torch.randn(2, 3, 32, 32)]


@pytest.mark.parametrize("name", ["gpt2", "bert", "resnet"])
@pytest.mark.sampled
def test_hugging_face_models_match_eager(name):
    model, inputs = tiny(name, layers=3)
    with torch.no_grad():
        assert_close(compiled(model.eval())(*inputs)[0], model(*inputs)[0], atol=1e-4, rtol=1e-4)
    assert len(kernels()) <= 5 < sum(kernel.places for kernel in kernels())
    assert_no_trouble()


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_into_an_input_touches_only_its_elements(device):
    def step(k, slots, keys, values, log, swapped):
        old = keys[slots] + 1
        keys[slots] = k
        values[1, :, 2:6][slots] = k[:, :4]
        log[3:5] = k[:2]
        before = swapped.clone()
        swapped[0] = 7.0
        return old, keys[:9] + 1, before + swapped

    shapes = [(4, 8), (1 << 14, 8), (2, 1 << 14, 8), (1 << 14, 8), (5, 8)]
    k, *caches = (torch.randn(shape, device=device) for shape in shapes)
    slots, expected = torch.tensor([7, 0, 5, 30], device=device), [cache.clone() for cache in caches]
    function = compiled(step)
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            results = function(k, slots, *caches)
        assert_close((results, caches), (step(k, slots, *expected), expected))
    assert max(max(each.cpu_memory_usage, each.device_memory_usage) for each in profile.events()) < 1 << 14
