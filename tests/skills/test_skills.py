import json
import subprocess
import sys
import venv

import pytest
from commands import kernwright
from docs.pages import read_page
from skills_ref import validate

from kernwright.skills import skill_folders

NAMES = [
    "gpu-paper-to-code",
    "hygon-hip-baseline-generator",
    "hygon-hip-kernel-optimizer",
    "krnopt-cuda-domain-optimization",
    "pytorch-to-kernel",
    "triton-cpu-kernel-engineer",
]


@pytest.fixture
def installed(tmp_path):
    folder = tmp_path / "l'équipe" / "my skills"
    assert [
        skill["name"] for skill in kernwright("skills", "install", "--to", folder, "--json").json["skills"]
    ] == NAMES
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", NAMES)
def test_a_skill_follows_the_specification_and_leads_to_each_of_its_pages(installed, name):
    skill = installed / name
    assert validate(skill) == []
    links = {skill / link.split("#")[0] for link in read_page(skill / "SKILL.md").links}
    assert links == set(skill.glob("*/*.md"))


def test_installing_again_keeps_edits_and_restores_what_is_missing(installed):
    before = contents(installed)
    page, script = installed / NAMES[0] / "SKILL.md", installed / NAMES[1] / "scripts/inspect_ref.py"
    page.write_text("mine")
    script.unlink()
    again = kernwright("skills", "install", "--to", installed)
    assert (again.status, page.read_text(), script.read_bytes()) == (0, "mine", before[script])
    assert "SKILL.md is yours" in again.stdout
    assert page.with_name("SKILL_generated.md").read_bytes() == before[page]

    after = contents(installed)
    kernwright("skills", "install", "--to", installed)
    assert contents(installed) == after
    kernwright("skills", "install", "--to", installed, "--force")
    assert page.read_bytes() == before[page]


def test_an_upgrade_replaces_what_was_not_edited(installed, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/another/python")
    assert not any(
        s["notes"] for s in kernwright("skills", "install", "--to", installed, "--json").json["skills"]
    )
    assert "/another/python" in (installed / NAMES[1] / "scripts/inspect_ref.py").read_text()


def test_the_scripts_run_from_a_python_that_lacks_kernwright(installed, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    scripts = sorted(installed.glob("*/scripts/*.py"))
    assert len(scripts) == 5
    for script in scripts:
        environment = {"PATH": str(tmp_path / "bare/bin")}
        finished = subprocess.run(
            [script, "--unknown", "--json"], env=environment, capture_output=True, text=True
        )
        assert "See `kernwright " in json.loads(finished.stdout)["error"]["remedy"], finished.stderr


def test_a_script_says_so_when_no_python_has_kernwright(tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
    kernwright("skills", "install", "--to", tmp_path)
    script = tmp_path / NAMES[1] / "scripts/inspect_ref.py"
    finished = subprocess.run(
        [script], env={"PATH": str(tmp_path / "bare/bin")}, capture_output=True, text=True
    )
    assert (finished.returncode, "Install Kernwright" in finished.stderr) == (2, True)


def test_a_wrong_place_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / NAMES[-1]).write_text("mine")
    for place, cause in [
        (tmp_path, "is a file"),
        (tmp_path / NAMES[-1], "is a file"),
        (tmp_path / NAMES[-1] / "below", "Cannot write"),
        (skill_folders()[0].parent, "own copy"),
    ]:
        finished = kernwright("skills", "install", "--to", place)
        assert (finished.status, cause in finished.stderr) == (2, True), finished.stderr
    assert contents(tmp_path) == {tmp_path / NAMES[-1]: b"mine"}
