import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, only_on

pytestmark = only_on("tensorflow")

VERSION = (ROOT / ".python-version").read_text().strip()
VENV = ".venv/pyvenv.cfg"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """On a machine whose only Python is a `python3` of another version."""
    write_script(tmp_path / "bin/python3", "echo Python 3.99.0")
    for tool in ("bash", "cat", "dirname", "make", "rm"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    for name in ("Makefile", ".python-version", "constraints.txt", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    return tmp_path


def run(checkout, *command):
    environment = {"PATH": str(checkout / "bin")}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "command", ["make run", "make constraints", "bash .ci/run", "bash .ci/wheel", "bash .ci/bazel"]
)
def test_a_missing_python_is_one_line_and_costs_no_environment(checkout, command):
    # As a version manager leaves it, for a version that it does not have.
    write_script(checkout / f"bin/python{VERSION}", "echo not installed >&2; exit 127")
    write_script(old := checkout / ".venv/bin/python", "echo 'pip 24.0 (python 3.11)'")
    done = run(checkout, *command.split())
    assert done.returncode and old.exists()
    assert re.fullmatch(f".*Install Python {VERSION} .*\n", done.stdout + done.stderr)


def test_an_environment_is_rebuilt_only_if_it_is_from_another_python(checkout):
    write_script(checkout / f"bin/python{VERSION}", f'exec "{sys.executable}" "$@"')
    write_script(python := checkout / ".venv/bin/python", "echo 'pip 24.0 (python 3.11)'")
    (checkout / VENV).touch()
    for is_kept in (False, True):
        (package := checkout / ".venv/package").touch()
        assert run(checkout, "make", VENV).returncode == 0
        assert package.exists() == is_kept
        assert run(checkout, python, "--version").stdout.startswith(f"Python {VERSION}.")


@pytest.mark.parametrize(
    ("path", "flags"), [("bin/python3", []), ("opt/python", ["PYTHON=opt/python"])]
)
def test_the_right_python_under_another_name(checkout, path, flags):
    write_script(checkout / path, f'echo "Python {VERSION}.0"; echo "$@" > arguments')
    assert run(checkout, "make", VENV, *flags).returncode == 0
    assert (checkout / "arguments").read_text() == "-m venv .venv\n"


def test_every_file_asks_for_the_same_python():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    assert re.fullmatch(r"3\.\d+", VERSION)
    assert tools["mypy"]["python_version"] == VERSION
    assert tools["ruff"]["target-version"] == f"py{VERSION.replace('.', '')}"
    assert f'python_requires=">={VERSION}"' in (ROOT / "setup.py").read_text("utf-8")
    assert f"Python {VERSION}" in (ROOT / "README.md").read_text("utf-8")


def test_the_constraints_are_exact_versions_and_no_addresses():
    _, *lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
