"""The commands that are only parsed, and why. Each pattern is searched for in a command's text."""

NOT_RUN = {
    r"--on ssh://": "needs a remote host",
    r"KernelBench/|Samples/": "needs an outside checkout",
    r"^make ": "sets up an environment, and then runs these tests or the commands of the README",
    r"^python benchmarks/": "takes minutes",
    r"moe/standalone.py": "takes minutes",
    r"moe bench --plan": "its status depends on the times",
    r"moe tune .*qwen3": "needs a GPU, and takes minutes",
    r"forgetting_attention.py --target cuda": "needs a GPU; test_attention.py runs the example",
    r"repro (check|init|run) mine|repro draft .*--agent": "needs the plan that the reader is to write",
    r"^perf ": "needs the counters of an ARM64 machine",
}

# These run only with `--campaign 1`, since other tests do the same. The text starts with the page's name.
SLOW = (r"^docs/export.md", r"^pytorch-to-kernel/", r" --backward", r"examples/published")
