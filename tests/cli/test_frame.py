import json
import re
import shlex
import subprocess
import sys
import time

import pytest
import typer
from commands import kernwright
from references import write_reference

from kernwright.cli import application, frame
from kernwright.cli.operations import operations


def test_help_imports_nothing_heavy():
    program = (
        "import sys; from kernwright.cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    )
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "preflight" in finished.stdout
    assert not {"torch", "numpy", "sympy", "triton", "jinja2", "yaml", "mcp", "ray", "transformers"} & set(
        finished.stderr.split()
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect"],
        ["inspekt"],
        ["inspect", "--ref", "absent.py"],
        ["inspect", "--ref", "a.py", "--atol", "x"],
    ],
)
def test_a_failure_is_one_document_and_no_traceback(arguments):
    finished = kernwright(*arguments, "--json")
    assert (finished.status, finished.json["error"]["code"]) == (2, "bad_input")
    assert finished.stderr == f"error: {finished.json['error']['message']}\n"


def test_what_the_users_code_prints_stays_out_of_the_document(tmp_path, capfd):
    from kernwright.cli import main

    source = """
        import ctypes, os
        print("one")
        os.write(1, b"two")
        ctypes.CDLL(None).printf(b"three")
        1 / 0
        ref = abs
    """
    kernwright("inspect", "--ref", write_reference(tmp_path, source), "--out", tmp_path / "a.json")
    assert main(["baseline", "--analysis", str(tmp_path / "a.json"), "--target", "cpu", "--json"]) == 2
    stdout, stderr = capfd.readouterr()
    assert json.loads(stdout)["error"]["line"]["text"] == "1 / 0"
    assert all(word in stderr for word in ("one", "two", "three"))


def test_a_files_text_does_not_drive_the_terminal(tmp_path):
    finished = kernwright("inspect", "--ref", write_reference(tmp_path, "x = = '\x1b[2J'"))
    assert ("\x1b" in finished.stderr, "\\x1b[2J" in finished.stderr) == (False, True)


@pytest.mark.parametrize("path", [*(" ".join(each.path) for each in operations()), "mcp"])
def test_each_commands_help_has_an_example_that_parses(path):
    text = kernwright(*path.split(), "--help").stdout
    (example,) = re.findall(r"Example:\n  kernwright (.*)", text)
    command = typer.main.get_command(application())
    for name in path.split():
        command = command.commands[name]
    assert not command.make_context("kernwright", shlex.split(example.removeprefix(path))).args
    assert not re.search(r"<\w+>|<=x|\bNone\b", text)


def test_a_long_step_keeps_showing_progress(monkeypatch, capsys):
    monkeypatch.setattr(frame, "_HEARTBEAT_SECONDS", 0.02)
    with frame._heartbeat():
        frame.progress("Compiling")
        time.sleep(0.3)
    assert "still working, 0 s after: Compiling" in capsys.readouterr().err
