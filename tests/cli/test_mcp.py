"""The server in a process of its own, driven by the SDK's client."""

import json
import os
import signal
import sys
from pathlib import Path

import anyio
import pytest
import typer
from commands import kernwright
from compiling import IN_A_CAMPAIGN
from jsonschema import Draft202012Validator
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from references import write_reference

from kernwright.cli import COMMANDS, application
from kernwright.cli.operations import operations

pytestmark = pytest.mark.anyio

NOISY = """
    import atexit, ctypes, os, sys
    print("noise from Python")
    os.write(1, b"noise from a descriptor")
    ctypes.CDLL(None).printf(b"noise from C")
    atexit.register(print, "noise at exit")
    assert sys.stdin.read() == ""

    def reference(x):
        return x.relu()
"""
# Stands in for a compiler that takes for ever, and says which processes wait for it.
STUCK_COMPILER = '#!/bin/sh\necho $$ $PPID > "$0.new" && mv "$0.new" "$0.pids"\nexec sleep 100\n'


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def connect(tmp_path):
    with (tmp_path / "log").open("w") as log:

        def connect(mode="auto", **environment):
            server = StdioServerParameters(
                command=sys.executable, args=["-m", "kernwright", "mcp"], env=os.environ | environment
            )
            return Client(stdio_client(server, errlog=log), mode=mode)

        yield connect


@pytest.mark.needs("g++")
@IN_A_CAMPAIGN
async def test_a_build_reports_progress_and_its_prints_go_to_the_log(tmp_path, connect):
    folder = tmp_path / "my kérnels"
    folder.mkdir()
    write_reference(folder, NOISY).rename(folder / "-relu.py")
    (folder / "typer.py").write_text("raise SystemExit('the folder is on the import path')")
    steps = []

    async def note(progress, total, message):
        steps.append((progress, message))

    async with connect() as client:
        arguments = {"ref": "-relu.py", "dims": [{"N": 100}], "target": "cpu", "budget": 0, "out_dir": "case"}
        result = await client.call_tool("build", arguments | {"cwd": str(folder)}, progress_callback=note)
        arguments = {"cases": ["case"], "as": "cmake", "out_dir": "library", "cwd": str(folder)}
        exported = (await client.call_tool("export", arguments)).structured_content
    assert all((folder / "library" / name).is_file() for name in ("CMakeLists.txt", *exported["files"]))
    document = result.structured_content
    assert not result.is_error, document
    assert document["correctness"]["passed"]
    assert (
        document
        == json.loads(result.content[0].text)
        == json.loads((folder / "case/result.json").read_text())
    )
    counts, messages = zip(*steps, strict=True)
    assert list(counts) == sorted(set(counts))
    assert "Reading -relu.py" in messages
    assert "noise" not in "".join(messages)
    assert (tmp_path / "log").read_text().count("noise ") >= 4


async def test_every_command_is_a_tool_and_bad_input_names_its_cause(tmp_path, connect):
    mistakes = [
        ("inspect", {}, "needs ref"),
        ("inspect", {"ref": "a.py", "dimms": "N=1"}, "does not take dimms"),
        ("inspect", {"ref": "a.py", "fixed_dims": "no"}, "true or false"),
        ("inspect", {"ref": ["a.py", "b.py"]}, "one value"),
        ("inspect", {"ref": "a\0.py"}, "null byte"),
        ("doctor", {"cwd": str(tmp_path / "absent")}, "no folder"),
        ("doctor", {"threads": "many"}, "--threads"),
    ]
    async with connect(mode="legacy") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        for name, arguments, cause in mistakes:
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert cause in result.structured_content["error"]["message"]
        with pytest.raises(MCPError, match="no tool 'mcp'"):
            await client.call_tool("mcp", {})
    assert {tool.title.split()[1] for tool in tools.values()} == set(COMMANDS) - {"mcp"}
    assert tools["optimize_open_iter"].input_schema["required"] == ["run_dir"]
    for tool in tools.values():
        Draft202012Validator.check_schema(tool.input_schema)
        assert tool.description


@pytest.mark.parametrize("operation", operations(), ids=lambda operation: operation.name)
def test_each_argument_reaches_its_parameter(operation):
    command = typer.main.get_command(application())
    for word in operation.path:
        command = command.commands[word]
    values = {}
    for number, parameter in enumerate(operation.parameters, 1):
        value = {bool: True, int: number, float: number + 0.5}.get(parameter.kind, f"--help {number}; '$x")
        values[parameter.name] = [value, value] if parameter.repeats else value
    Draft202012Validator(operation.schema()).validate(values)
    parsed = command.make_context("tool", operation.argv(values)[len(operation.path) :]).params
    for parameter in operation.parameters:
        (name,) = (param.name for param in command.params if (parameter.flag or parameter.name) in param.opts)
        found, given = parsed[name], values[parameter.name]
        found, given = (found, given) if parameter.repeats else ([found], [given])
        assert [*map(str, found)] == [*map(str, given)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.02)


async def test_a_call_that_is_cancelled_or_dies_costs_only_that_call(tmp_path, connect):
    compiler, pids = tmp_path / "c++", tmp_path / "c++.pids"
    compiler.write_text(STUCK_COMPILER)
    compiler.chmod(0o755)

    async def stuck_processes():
        await until(pids.exists)
        found = [int(word) for word in pids.read_text().split()]
        pids.unlink()
        return found

    async def kill_the_command():
        for pid in reversed(await stuck_processes()):
            os.kill(pid, signal.SIGKILL)

    async with connect(CXX=str(compiler)) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "doctor", {"target": "cpu"})
            started = await stuck_processes()
            tasks.cancel_scope.cancel()
        await until(lambda: not any(map(is_running, started)))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kill_the_command)
            died = await client.call_tool("doctor", {"target": "cpu"})
        assert "died: Killed" in died.structured_content["error"]["message"]

        assert not (await client.call_tool("skills_install", {"to": str(tmp_path / "skills")})).is_error


@pytest.mark.parametrize(("version", "cause"), [(None, "not installed"), ("1.9.0", "this is 1.9.0")])
def test_without_the_sdk_the_remedy_is_named(monkeypatch, version, cause):
    from importlib import metadata

    def find(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", find)
    finished = kernwright("mcp")
    assert (finished.status, finished.stdout) == (2, "")
    assert cause in finished.stderr
    assert "pip install" in finished.stderr
