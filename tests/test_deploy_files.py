"""The systemd unit, the launchd agent and the Containerfile, as far as no service has to run."""

import configparser
import os
import plistlib
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tokenmill import cli
from tokenmill.server import ServerSettings

ROOT = Path(__file__).parents[1]
UNIT, AGENT = ROOT / "deploy/tokenmill.service", ROOT / "deploy/tokenmill.plist"


@pytest.fixture
def home(tmp_path):
    """A home with a space in its path, and a `tokenmill` that prints its arguments."""
    (home := tmp_path / "a home").joinpath("Library/Logs").mkdir(parents=True)
    (command := home / ".local/bin/tokenmill").parent.mkdir(parents=True)
    command.write_text('#!/bin/sh\necho "$@" >&2')
    command.chmod(0o755)
    return home


def parsed(monkeypatch, words, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return cli._parser().parse_args(words)


@pytest.mark.system("systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(home, tmp_path):
    env = os.environ | {"HOME": str(home), "XDG_RUNTIME_DIR": str(tmp_path)}
    done = subprocess.run(
        ["systemd-analyze", "--user", "verify", UNIT], env=env, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_unit_serves_and_waits_for_the_drain(monkeypatch):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    assert parsed(monkeypatch, shlex.split(unit["Service"]["ExecStart"])[1:], {}).command == "serve"
    assert unit.getint("Service", "TimeoutStopSec") > ServerSettings.drain_seconds


@pytest.mark.skipif(os.name != "posix", reason="needs /bin/sh")
def test_the_agent_serves_logs_and_waits_for_the_drain(home, monkeypatch):
    agent = plistlib.loads(AGENT.read_bytes())
    subprocess.run(agent["ProgramArguments"], env={"HOME": str(home)}, check=True)
    words = (home / "Library/Logs/tokenmill.log").read_text().split()
    assert parsed(monkeypatch, words, agent["EnvironmentVariables"]).command == "serve"
    assert agent["ExitTimeOut"] > ServerSettings.drain_seconds


def test_the_image_gets_the_files_that_it_copies_and_listens_on_its_port(monkeypatch):
    text = (ROOT / "Containerfile").read_text()
    copied = {
        name for line in re.findall(r"^COPY (\w.*) \S+$", text, re.M) for name in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
    variables = dict(re.findall(r"(TOKENMILL_\w+)=(\S+)", text))
    args = parsed(monkeypatch, re.findall(r'^CMD \["(\w+)"\]', text, re.M), variables)
    assert args.host == "0.0.0.0" and f"\nEXPOSE {args.port}\n" in text
