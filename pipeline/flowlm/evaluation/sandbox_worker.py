"""The program inside the sandbox. It is sent as text, so the container does not need flowlm.

It reads one pickled job from standard input, and prints one verdict per program. `job["tests"]` holds a
`reference` program and either a `script` that raises if the program before it is wrong, or EvalPlus's
`suites` of inputs with their `dataset`, `entry_point` and `atol`. Any other outcome than a verdict per
program and exit status 0 is a failure of the sandbox.
"""

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import pickle
import platform
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

Test = Callable[[str], bool]

PASSED, UNCONFINED = b"passed", b"cannot confine a program"
OUTCOME_BYTES = 200
FILE_BYTES = 16 * 2**20
REFERENCE_TIME_FACTOR = 10

# By machine: its audit code, then the numbers of clone and of the other calls that are refused.
SYSTEM_CALLS = {
    # fork, vfork, socket, kill, tkill, tgkill, rt_sigqueueinfo, rt_tgsigqueueinfo, ptrace,
    # process_vm_writev, unshare, shmget, memfd_create
    "x86_64": (0xC000003E, 56, (57, 58, 41, 62, 200, 234, 129, 297, 101, 311, 272, 29, 319)),
    # The same, without fork and vfork, which it lacks.
    "aarch64": (0xC00000B7, 220, (198, 129, 130, 131, 138, 240, 117, 271, 97, 194, 279)),
}
# pidfd_send_signal, io_uring_setup, clone3: one number on all machines.
NEWER_SYSTEM_CALLS = (424, 425, 435)


def restrict_system_calls() -> None:
    """No new processes, sockets or signals. RLIMIT_NPROC is not enough, because root is exempt from it."""
    if platform.machine() not in SYSTEM_CALLS:
        raise OSError(f"no system call filter for {platform.machine()}")
    architecture, clone, refused = SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_any_bit, finish = 0x20, 0x15, 0x45, 0x06
    # ENOSYS makes the C library retry a refused clone3 as clone, whose flags a filter can see.
    allow, refuse = (finish, 0, 0, 0x7FFF0000), (finish, 0, 0, 0x00050000 | errno.ENOSYS)
    x32_call, clone_thread = 0x40000000, 0x10000
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse]
    steps += [(load, 0, 0, 0), (if_any_bit, 0, 1, x32_call), refuse]
    for number in (*refused, *NEWER_SYSTEM_CALLS):
        steps += [(if_equal, 0, 1, number), refuse]
    steps += [
        (if_equal, 1, 0, clone),
        allow,
        (load, 0, 0, 16),
        (if_any_bit, 1, 0, clone_thread),
        refuse,
        allow,
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, filter_mode = 38, 22, word(2)
    if prctl(no_new_privileges, word(1), word(0), word(0), word(0)) or prctl(
        set_seccomp, filter_mode, program
    ):
        raise OSError(f"seccomp: {os.strerror(ctypes.get_errno())}")


def confine(memory_bytes: int, folder: str) -> None:
    os.chdir(folder)
    tempfile.tempdir = folder
    for kind, limit in (
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_STACK, memory_bytes),
        (resource.RLIMIT_FSIZE, FILE_BYTES),
        (resource.RLIMIT_NPROC, 64),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ):
        ceiling = resource.getrlimit(kind)[1]
        limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(kind, (limit, limit))
    restrict_system_calls()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)


def wait_or_kill(child: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (remaining := deadline - time.monotonic()) > 0:
        signal.sigtimedwait([signal.SIGCHLD], remaining)
        ended, status = os.waitpid(child, os.WNOHANG)
        # A confined program cannot send signals, so this one came from the machine.
        if ended and os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
            sys.exit("a program was killed from outside, probably for lack of memory; use fewer workers")
        if ended:
            return
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def outcome(test: Test, seconds: float, program: str, memory_bytes: int) -> bytes:
    """PASSED, or why not. It travels in shared memory, because a program may exit with any status."""
    folder = tempfile.mkdtemp()
    with mmap.mmap(-1, OUTCOME_BYTES) as shared:

        def report(text: bytes) -> None:
            shared[:] = text[:OUTCOME_BYTES].ljust(OUTCOME_BYTES)

        report(UNCONFINED)
        child = os.fork()
        if child == 0:
            prefix = UNCONFINED + b": "
            try:
                confine(memory_bytes, folder)
                prefix = b""
                report(b"crashed or out of time")
                report(PASSED if test(program) else b"wrong, or out of time or memory")
            except BaseException as error:
                report(prefix + ascii(error).encode())
            finally:
                os._exit(0)
        wait_or_kill(child, seconds)
        result = shared[:].strip()
    shutil.rmtree(folder, ignore_errors=True)
    if result.startswith(UNCONFINED):
        sys.exit(result.decode(errors="replace"))
    return result


def script_test(script: str, program: str) -> bool:
    # Run apart, so that an unclosed string in the program cannot swallow the script.
    names: dict[str, Any] = {}
    exec(program, names)
    exec(script, names)
    return True


def evalplus_test(tests: dict[str, Any], inputs: list[Any], job: dict[str, Any]) -> tuple[Test, float]:
    """EvalPlus's comparison with the reference's outputs, and the time that it allows for all of them."""
    from evalplus.eval import _SUCCESS, MBPP_OUTPUT_NOT_NONE_TASKS, unsafe_execute
    from evalplus.gen.util import trusted_exec

    dataset, entry_point = tests["dataset"], tests["entry_point"]
    only_not_none = dataset == "mbpp" and entry_point in MBPP_OUTPUT_NOT_NONE_TASKS
    with contextlib.redirect_stdout(io.StringIO()):
        expected, times = trusted_exec(tests["reference"], inputs, entry_point, True, only_not_none)
    limits = [max(job["test_seconds"], REFERENCE_TIME_FACTOR * seconds) for seconds in times]

    def test(program: str) -> bool:
        # Not `untrusted_check`: it forks, and in 0.3.1 it fails every solution of HumanEval/32.
        status, progress = SimpleNamespace(value=None), SimpleNamespace(value=0)
        # Its clean-up raises if the program left a file, when the status is already known.
        with contextlib.suppress(Exception):
            unsafe_execute(
                dataset,
                entry_point,
                program,
                inputs,
                expected,
                limits,
                tests["atol"],
                True,
                status,
                {},
                progress,
            )
        return status.value == _SUCCESS

    return test, min(job["suite_seconds"], sum(limits))


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", EVALPLUS_MAX_MEMORY_BYTES="-1")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    job = pickle.load(sys.stdin.buffer)
    tests = job["tests"]
    checks: list[tuple[Test, float]]
    if "script" in tests:
        checks = [(functools.partial(script_test, tests["script"]), job["test_seconds"])]
    else:
        checks = [evalplus_test(tests, inputs, job) for inputs in tests["suites"]]

    def failure(program: str) -> bytes | None:
        outcomes = (outcome(test, seconds, program, job["memory_bytes"]) for test, seconds in checks)
        return next((result for result in outcomes if result != PASSED), None)

    verdicts = [failure(program) is None for program in job["programs"]]
    # If nothing passes, the limits or the container may be at fault. The reference tells.
    if not any(verdicts) and (reason := failure(tests["reference"])) is not None:
        sys.exit(f"even the reference solution fails in it: {reason.decode(errors='replace')}")
    for verdict in verdicts:
        print("verdict pass" if verdict else "verdict fail")


if __name__ == "__main__":
    main()
