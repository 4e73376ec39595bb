"""Whole models under `torch.compile(backend="kernwright")`, beside eager and Inductor.

Needs `pip install transformers`; on a CPU it downloads the models from Hugging Face. Prints a Markdown table,
and exits with 1 if a result or a gradient parts from eager's. For the time of a first compile, give one model
and one phase, and point XDG_CACHE_HOME and TORCHINDUCTOR_CACHE_DIR at empty folders.
"""

import argparse
import gc
import logging
import os
import statistics
import sys
import time

from kernwright.judge.process import WARM_ALLOCATOR

if __name__ == "__main__" and WARM_ALLOCATOR.items() - os.environ.items():
    # Otherwise page faults, which glibc's thresholds decide, would count for much of each time.
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WARM_ALLOCATOR)

import torch
import transformers
from model_cases import MODELS

PHASES = ("inference", "training")
# Of the largest element: for the result, and for the gradients of all parameters taken together.
MOST_ERROR = {"cpu": {"inference": 1e-4, "training": 1e-2}, "cuda": {"inference": 0.05, "training": 0.25}}
# Steps between two waits for the device, as in a loop that reads its results now and then.
STEPS = {"cpu": 1, "cuda": 10}


class Run:
    """A model in one phase. With a cache it decodes, and then in `reduce-overhead` mode."""

    def __init__(self, name, phase, device):
        torch.manual_seed(0)
        with torch.device(device):
            self.model, self.inputs, self.labels = MODELS[device][name]()
        self.model.train(phase == "training")
        self.device, self.cache = device, self.inputs.get("past_key_values")
        self.lengths = [layer.cumulative_length for layer in self.cache.layers] if self.cache else []
        self.start = [length.clone() for length in self.lengths]

    def compiled(self, backend):
        return torch.compile(self.model, backend=backend, mode="reduce-overhead" if self.cache else None)

    def step(self, function):
        if not self.model.training:
            with torch.no_grad():
                return function(**self.inputs).logits
        self.model.zero_grad()
        output = function(**self.inputs, labels=self.labels)
        output.loss.backward()
        return output.logits

    def rewind(self):
        for length, start in zip(self.lengths, self.start, strict=True):
            length.copy_(start)
        if self.device == "cuda":
            torch.cuda.synchronize()

    def results(self, function):
        """The logits and, in training, the gradients. The seed makes dropout the same as in eager."""
        torch.manual_seed(0)
        self.rewind()
        logits = self.step(function).detach().clone()
        return [logits, *(p.grad for p in self.model.parameters() if p.grad is not None)]

    def milliseconds(self, function):
        self.rewind()
        start = time.perf_counter()
        for _ in range(STEPS[self.device]):
            self.step(function)
        if self.device == "cuda":
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / STEPS[self.device]

    def peak_gigabytes(self, function):
        self.model.zero_grad()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.step(function)
        return torch.cuda.max_memory_allocated() / 1e9


def error(results, expected):
    def share(ours, theirs):
        pairs = zip(ours, theirs, strict=True)
        worst = torch.stack([(a - b).abs().max() for a, b in pairs]).max()
        return worst / max(tensor.abs().max() for tensor in theirs)

    parts = [slice(1), slice(1, None)] if len(expected) > 1 else [slice(1)]
    return float(torch.stack([share(results[part], expected[part]) for part in parts]).max())


def prepared(run, backends):
    """The contestants, the seconds of each compile, and how far our results are from eager's."""
    functions, first = {"eager": run.model}, {}
    expected = run.results(run.model)
    for backend in backends:
        functions[backend] = run.compiled(backend)
        start = time.perf_counter()
        run.results(functions[backend])
        first[backend] = time.perf_counter() - start
    # A CUDA graph is recorded in the second call, and replayed in the third.
    for _ in range(2 if run.cache else 1):
        worst = error(run.results(functions["kernwright"]), expected)
    return functions, first, worst


def cells_of(run, functions, rounds):
    samples = {contestant: [] for contestant in functions}
    for _ in range(1 + rounds):
        for contestant, function in functions.items():
            samples[contestant].append(run.milliseconds(function))
    times = {contestant: statistics.median(taken[1:]) for contestant, taken in samples.items()}
    quartiles = {contestant: statistics.quantiles(taken[1:]) for contestant, taken in samples.items()}
    spread = max((high - low) / middle for low, middle, high in quartiles.values())
    ours = times.pop("kernwright")
    cells = [f"{taken:.4g}" for taken in (ours, *times.values())]
    cells += [f"{min(times.values()) / ours:.2f}x", f"{spread:.0%}"]
    if run.device == "cuda":
        cells.append(", ".join(f"{run.peak_gigabytes(each):.2f}" for each in list(functions.values())[1:]))
    return cells


def measure(name, phase, device, backends, rounds):
    torch.compiler.reset()
    run = Run(name, phase, device)
    if phase == "training" and run.labels is None:
        return True
    functions, first, worst = prepared(run, backends)
    shape = "x".join(map(str, next(iter(run.inputs.values())).shape))
    seconds = ", ".join(f"{each:.0f}" for each in first.values())
    cells = [name, shape, phase, *cells_of(run, functions, rounds), f"{worst:.0e}", seconds]
    print("|", " | ".join(cells), "|", flush=True)
    return worst <= MOST_ERROR[device][phase]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MODELS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--models", nargs="+", help="; ".join(f"{k}: {' '.join(v)}" for k, v in MODELS.items())
    )
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--rounds", type=int, default=7, help="timed turns of each, interleaved; at least 2")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print what became of each graph")
    arguments = parser.parse_args()
    device, names = arguments.device, arguments.models or MODELS[arguments.device]
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if unknown := [name for name in names if name not in MODELS[device]]:
        parser.error(f"there is no model {unknown[0]} for {device}: choose from {', '.join(MODELS[device])}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("kernwright").setLevel(logging.INFO)
    backends = ["kernwright"] if arguments.no_inductor else ["kernwright", "inductor"]
    columns = ["Model", "Input", "Phase", "Ours", "Eager", *map(str.capitalize, backends[1:]), "Speed-up"]
    columns += ["Spread", *["Peak, GB"] * (device == "cuda"), "Error", "First call, s"]
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}; medians in milliseconds\n")
    print("|", " | ".join(columns), "|\n|" + " --- |" * 3 + " --: |" * (len(columns) - 3))
    matches = []
    for name in names:
        for phase in arguments.phases:
            matches.append(measure(name, phase, device, backends, arguments.rounds))
            gc.collect()
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
