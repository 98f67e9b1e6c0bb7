"""Benchmarks, and tasks for a user's own file."""

from pathlib import Path

from flowlm.errors import FlowlmError, suggest
from flowlm.evaluation.tasks.base import Problem, Task
from flowlm.evaluation.tasks.config import TaskConfig
from flowlm.evaluation.tasks.evalplus_releases import HumanEval, HumanEvalPlus, Mbpp378
from flowlm.evaluation.tasks.exact import Exact
from flowlm.evaluation.tasks.gen_ppl import GenPpl
from flowlm.evaluation.tasks.math500 import Math500
from flowlm.evaluation.tasks.mbpp500 import Mbpp500
from flowlm.evaluation.tasks.measured import MeasuredTask
from flowlm.evaluation.tasks.mmlu import Mmlu
from flowlm.evaluation.tasks.numeric import Gsm8k, Numeric
from flowlm.evaluation.tasks.references import Wmt14DeEn, Xsum

__all__ = [
    "TASKS",
    "MeasuredTask",
    "Problem",
    "Task",
    "TaskConfig",
    "check_task",
    "download_task",
    "load_task",
    "task_identity",
]

TASKS: dict[str, type[Task]] = {
    "gsm8k": Gsm8k,
    "math500": Math500,
    "humaneval": HumanEval,
    "humaneval-plus": HumanEvalPlus,
    "mbpp-378": Mbpp378,
    "mbpp-500": Mbpp500,
    "mmlu": Mmlu,
    "numeric": Numeric,
    "exact": Exact,
    "gen-ppl": GenPpl,
    "xsum": Xsum,
    "wmt14-de-en": Wmt14DeEn,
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


def download_task(config: TaskConfig) -> None:
    """Fetch the problems, and any scorer and real text, so that nodes without a network find them."""
    _unloaded_task(config).download()


def load_task(config: TaskConfig) -> Task:
    """Read the problems. A published source is downloaded once, and found offline after that."""
    task = _unloaded_task(config)
    task.load()
    return task
