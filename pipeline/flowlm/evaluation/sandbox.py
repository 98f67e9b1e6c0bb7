"""Runs generated programs in a container. docs/scoring.md says what it stops and what it does not."""

import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from flowlm.config import Section
from flowlm.errors import FlowlmError

_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/proc/meminfo")
_SCRATCH_BYTES = 64 * 2**20
_WORKER = Path(__file__).with_name("sandbox_worker.py")
# Covers starting a container and importing NumPy from a slow shared file system.
_START_SECONDS = 120
# EvalPlus's allowance for one program on one set of tests.
_SUITE_SECONDS = 60


class SandboxConfig(Section):
    # A site's own container command, ending in the Python inside it. None stands for bubblewrap.
    command: list[str] | None = Field(default=None, min_length=1)
    seconds: float = Field(default=20.0, gt=0)
    memory_gib: float = Field(default=6.0, gt=0)
    workers: int | None = Field(default=None, gt=0)


class SandboxError(FlowlmError):
    """The sandbox itself failed, which says nothing about the program that it was given."""


def worker_count(config: SandboxConfig) -> int:
    """By default one program per core, but no more than fit in memory at their limit."""
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return config.workers or max(1, min(len(os.sched_getaffinity(0)), int(memory_gib / config.memory_gib)))


def check_sandbox(config: SandboxConfig, modules: Sequence[str] = ()) -> None:
    """Refuse unless the sandbox starts, has `modules`, and tells a right program from a wrong one."""
    imports = "".join(f"import {module}\n" for module in modules)
    tests = {"script": imports + "assert answer == 1", "reference": "answer = 1"}
    if run_programs(config, tests, ["answer = 1", "answer = 2"]) != [True, False]:
        raise SandboxError("the sandbox misjudged its test programs")


def run_programs(config: SandboxConfig, tests: dict[str, Any], programs: Sequence[str]) -> list[bool]:
    """Whether each program passes `tests`, in either form that `sandbox_worker` describes."""
    suite_seconds = max(_SUITE_SECONDS, config.seconds)
    program_seconds = len(tests["suites"]) * suite_seconds if "suites" in tests else config.seconds
    job = {
        "tests": tests,
        "programs": list(programs),
        "test_seconds": config.seconds,
        "suite_seconds": suite_seconds,
        "memory_bytes": int(config.memory_gib * 2**30),
    }
    python = config.command or _bubblewrap_command()
    try:
        result = subprocess.run(
            [*python, "-c", _WORKER.read_text(encoding="utf-8")],
            input=pickle.dumps(job, protocol=4),
            capture_output=True,
            env=None if config.command else {},
            timeout=_START_SECONDS + (len(programs) + 2) * program_seconds,
        )
    except OSError as error:
        raise SandboxError(f"cannot start the sandbox command '{python[0]}': {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SandboxError(f"the sandbox did not finish within {error.timeout:.0f} s") from error
    # Only plain text is read back, because what comes out of the sandbox is not trusted.
    lines = result.stdout.splitlines()
    verdicts = [line == b"verdict pass" for line in lines if line in (b"verdict pass", b"verdict fail")]
    if result.returncode != 0 or len(verdicts) != len(programs):
        reasons = result.stderr.decode(errors="replace").strip().splitlines()
        reason = reasons[-1] if reasons else f"'{python[0]}' gave no verdicts (status {result.returncode})"
        raise SandboxError(f"the sandbox failed: {reason}")
    return verdicts


def _bubblewrap_command() -> list[str]:
    """This Python, seeing only the system, itself and its packages, all read-only."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError(
            "generated code runs only in a sandbox: install bubblewrap (apt-get install bubblewrap), "
            "or name your site's container in sandbox.command"
        )
    python = str(Path(sys.executable).resolve())
    # Not the prefixes themselves: those may be a home or project folder.
    libraries = [str(Path(sys.base_prefix, "lib").resolve()), str(Path(python).parents[1] / "lib")]
    packages = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    packages += [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    command = [bwrap, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--setenv", "PYTHONPATH", ":".join(dict.fromkeys(packages))]
    # Fixed hashing keeps the verdict of a program that depends on set order the same in every run.
    command += ["--setenv", "PYTHONHASHSEED", "0", *_scratch_size_option(bwrap), "--tmpfs", "/tmp"]
    for path in dict.fromkeys([*_SYSTEM_PATHS, python, *libraries, *packages]):
        command += ["--ro-bind-try", path, path]
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    return [*command, python, "-S"]


@cache
def _scratch_size_option(bwrap: str) -> list[str]:
    """bubblewrap has had it only since 0.7, and clusters often run older ones."""
    usage = subprocess.run([bwrap, "--help"], capture_output=True).stdout
    return ["--size", str(_SCRATCH_BYTES)] if b"--size" in usage else []
