"""How tools/setup chooses its interpreter. Stub programs stand in for Python and uv."""

import os
import shutil
import subprocess

import pytest

from support import CHECKOUT

VERSION = (CHECKOUT / ".python-version").read_text().strip()
PYTHON_STUB = """#!/bin/sh
case "$*" in
    *version_info*) echo {version} ;;
    *_base_executable*) echo "$0" ;;
    "-m venv --clear .venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; cp "$0" .venv/bin/pip ;;
    "-m pip install --quiet --no-compile --requirement requirements.txt") echo {version} >> installations ;;
    *) exit 1 ;;
esac
"""  # noqa: E501


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def write_python(path, version):
    return write_program(path, PYTHON_STUB.format(version=version))


@pytest.fixture
def project(tmp_path):
    """A copy of the setup files, with a PATH on which `python3` is a later version."""
    for name in ("tools/setup", ".python-version", "pyproject.toml", "requirements.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(CHECKOUT / name, tmp_path / name)
    for name in ("requirements-label.txt", "requirements-peers.txt"):
        (tmp_path / name).touch()
    write_python(tmp_path / "bin/python3", "3.99")
    for name in ("bash", "cat", "cksum", "cp", "dirname", "mkdir", "mktemp", "rm", "tr"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def run_setup(project, **environment):
    environment |= {"PATH": os.fspath(project / "bin")}
    return subprocess.run(project / "tools/setup", env=environment, capture_output=True, text=True)


def list_installations(project):
    return (project / "installations").read_text().split()


def test_setup_rebuilds_a_venv_of_another_version_once(project):
    write_python(project / f"bin/python{VERSION}", VERSION)
    for name in ("python", "pip"):
        write_python(project / ".venv/bin" / name, "3.11")
    assert [run_setup(project).returncode for _ in range(2)] == [0, 0]
    assert list_installations(project) == [VERSION]


def test_setup_gets_a_missing_python_from_uv(project):
    source, installed = write_python(project / "download", VERSION), project / "managed"
    write_program(
        project / "bin/uv",
        f'#!/bin/sh\n[ "$2" = install ] && exec cp {source} {installed}\n'
        f"[ -e {installed} ] && echo {installed}\n",
    )
    assert run_setup(project).returncode == 0
    assert list_installations(project) == [VERSION]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, f"Error: install Python {VERSION} "), ({"PYTHON": "python3"}, "Error: PYTHON=python3 ")],
)
def test_setup_names_what_is_missing_and_keeps_the_old_venv(project, environment, expected):
    old_python = write_python(project / ".venv/bin/python", "3.11")
    result = run_setup(project, **environment)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(expected)
    assert old_python.exists()
