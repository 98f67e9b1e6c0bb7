"""Benchmarks, and tasks for a user's own file."""

from pathlib import Path

from flowlm.errors import FlowlmError, suggest
from flowlm.evaluation.tasks.base import Problem, Task
from flowlm.evaluation.tasks.config import TaskConfig
from flowlm.evaluation.tasks.exact import Exact
from flowlm.evaluation.tasks.numeric import Gsm8k, Numeric

__all__ = ["TASKS", "Problem", "Task", "TaskConfig", "check_task", "load_task", "task_identity"]

TASKS: dict[str, type[Task]] = {
    "gsm8k": Gsm8k,
    "numeric": Numeric,
    "exact": Exact,
}


def _unloaded_task(config: TaskConfig) -> Task:
    if config.task not in TASKS:
        raise FlowlmError(f"unknown task '{config.task}'; {suggest(config.task, TASKS)}")
    return TASKS[config.task](config)


def check_task(config: TaskConfig) -> None:
    """Refuse, quickly and without a network, a task that could not be scored on this machine."""
    _unloaded_task(config).check()


def task_identity(config: TaskConfig, cache_dir: Path) -> str:
    """A name that changes with the problems, and not with how they are scored."""
    return _unloaded_task(config).identity(cache_dir)


def load_task(config: TaskConfig) -> Task:
    """Read the problems. A published source is downloaded once, and found offline after that."""
    task = _unloaded_task(config)
    task.load()
    return task
