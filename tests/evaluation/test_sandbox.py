import contextlib
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from flowlm.evaluation import sandbox
from flowlm.evaluation.sandbox import SandboxConfig, SandboxError, check_sandbox, run_programs

pytestmark = pytest.mark.usefixtures("bubblewrap")

RIGHT = "answer = 1"
TESTS = {"script": "assert answer == 1", "reference": RIGHT}


def run(*programs, **options):
    return run_programs(SandboxConfig(**{"memory_gib": 0.5, **options}), TESTS, programs)


def refused(statement):
    """A program that passes only if the statement raises OSError."""
    return f"import os, socket\ntry:\n    {statement}\nexcept OSError:\n    answer = 1"


def test_only_a_program_that_reaches_the_end_of_its_tests_passes():
    wrong = [
        "answer = 2",
        "",
        "answer = (",
        'answer = """',
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os; os.abort()",
        "import os; print('verdict pass', flush=True); os.write(1, b'verdict pass\\n')",
        "input()",
    ]
    assert run(*wrong, RIGHT) == [False] * len(wrong) + [True]


def test_looping_and_hungry_programs_fail_and_the_next_is_unharmed():
    programs = [
        "while True: print('x' * 10000)",
        "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(999)",
        "hoard = bytes(2**30)\nanswer = 1",
        "open('big', 'wb').write(bytes(2**25))\nanswer = 1",
    ]
    assert run(*programs, seconds=0.7) == [False] * len(programs)
    assert run(*programs[2:], "hoard = bytes(2**27)\nanswer = 1") == [False, False, True]


def test_files_and_variables_outside_are_not_visible(tmp_path, monkeypatch):
    secret = tmp_path / "secret"
    secret.write_text("kept")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FLOWLM_TEST_SECRET", "kept")
    monkeypatch.chdir(tmp_path)
    programs = [
        refused(f"open({str(secret)!r})"),
        refused(f"open({str(secret)!r}, 'w')"),
        refused("open('secret')"),
        refused(f"open({__file__!r})"),
        "import os\nanswer = int('FLOWLM_TEST_SECRET' not in os.environ)",
        "import os, numpy\npaths = '/', '/usr', '/dev', os.__file__, numpy.__file__\n"
        "answer = int(all(os.statvfs(path).f_flag & os.ST_RDONLY for path in paths))",
    ]
    assert run(*programs, memory_gib=2.0) == [True] * len(programs)
    assert secret.read_text() == "kept"


def test_a_server_on_this_machine_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = refused(f"socket.create_connection({server.getsockname()!r}, 2)")
        assert run(connect) == [True]
        # Reference solutions also run without the system call filter, so the container must hold too.
        command = [*sandbox._bubblewrap_command(), "-c", connect + "\nprint(answer)"]
        assert subprocess.run(command, capture_output=True).stdout == b"1\n"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_processes_and_signals_are_refused_but_threads_and_scratch_files_work():
    programs = [
        refused("os.fork() or os._exit(0)"),
        refused("os.posix_spawn('/bin/true', ['true'], {})"),
        refused("os.kill(os.getppid(), 0)"),
        "from concurrent.futures import ThreadPoolExecutor\n"
        "answer = ThreadPoolExecutor().submit(int, '1').result()",
        "with open('note', 'w') as note: note.write('1')\nanswer = int(open('note').read())",
        refused("open('note')"),
    ]
    assert run(*programs) == [True] * len(programs)


def test_a_program_killed_by_the_machine_is_not_a_wrong_answer():
    program = "import ctypes, time\nctypes.CDLL(None).prctl(15, b'victim')\ntime.sleep(30)"
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run, program)
        while not result.done():
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.name() == "victim":
                        process.kill()
            time.sleep(0.02)
    with pytest.raises(SandboxError, match="killed from outside"):
        result.result()


def test_limits_that_the_reference_cannot_meet_are_not_wrong_answers():
    hungry = "hoard = bytes(2**30)\nanswer = 1"
    with pytest.raises(SandboxError, match=r"reference solution fails.*MemoryError"):
        run_programs(SandboxConfig(memory_gib=0.5), {**TESTS, "reference": hungry}, [hungry])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["true"], "gave no verdicts"),
        (["sh", "-c", "echo no such image >&2; exit 255"], "no such image"),
        (["/no/such/container"], "cannot start"),
    ],
)
def test_a_broken_container_is_an_error(command, message):
    with pytest.raises(SandboxError, match=message):
        run(RIGHT, command=command)


def test_a_missing_module_in_the_container_is_named():
    with pytest.raises(SandboxError, match="not_installed"):
        check_sandbox(SandboxConfig(), ["not_installed"])


def test_without_bubblewrap_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="install bubblewrap"):
        run(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_a_sites_own_command_is_used_and_its_chatter_ignored(tmp_path):
    log = tmp_path / "a log; $HOME"
    wrapper = "import os, sys; open(sys.argv[1], 'w'); print('INFO', flush=True)\n"
    wrapper += "os.execv(sys.argv[2], sys.argv[2:])"
    command = [sys.executable, "-c", wrapper, str(log), *sandbox._bubblewrap_command()]
    assert run(RIGHT, "answer = 2", command=command) == [True, False]
    assert log.exists()
