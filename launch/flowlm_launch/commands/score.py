"""`score`: judge or measure a file of responses."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from flowlm.errors import FlowlmError

_TASK_OPTIONS = (
    "task",
    "limit",
    "id_column",
    "question_column",
    "answer_column",
    "rule",
    "scorer",
    "real_tokenizer",
)
_TABLE_OPTIONS = ("split", "separator", "text", "detokenizer", "document")
_SANDBOX_OPTIONS = ("command", "seconds", "memory_gib", "workers")


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "score",
        help="score a file of responses",
        description="Score rows of {id, response, optional seed}, and write scores.json and verdicts.jsonl.",
    )
    parser.set_defaults(handler=_score)
    parser.add_argument(
        "task",
        metavar="TASK",
        help="gsm8k, math500, humaneval, humaneval-plus, mbpp-378, mbpp-500, mmlu, "
        "xsum, wmt14-de-en or gen-ppl; numeric or exact for your own questions",
    )
    parser.add_argument("samples", metavar="SAMPLES.jsonl", type=Path, help="the responses")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write the results")
    parser.add_argument("--rule", help="the rule behind the headline pass@1 (default: the task's first)")

    problems = parser.add_argument_group("problems")
    problems.add_argument("--data", metavar="FILE", help="the problems (default: download the benchmark)")
    problems.add_argument("--limit", metavar="N", type=int, help="only the first N problems")
    problems.add_argument("--split", help="of a folder or Hub dataset in --data (default: test)")
    problems.add_argument("--separator", metavar="CHAR", help="of a CSV file in --data")
    for column in ("id", "question", "answer"):
        problems.add_argument(
            f"--{column}-column", metavar="NAME", help=f"the column that holds the {column}"
        )

    perplexity = parser.add_argument_group(
        "gen-ppl", "--data is real text, and --limit the number of samples"
    )
    perplexity.add_argument("--scorer", metavar="MODEL", help="a folder or Hub id (default: GPT-2 Large)")
    perplexity.add_argument(
        "--text-column", dest="text", metavar="NAME", help="the column that holds the text"
    )
    perplexity.add_argument("--document", help="what a document of a .txt file is: line (default) or file")
    perplexity.add_argument("--detokenizer", metavar="NAME", help="wiki, ptb, lm1b, lambada or wiki+lm1b")
    perplexity.add_argument(
        "--real-tokenizer", metavar="MODEL", help="pass the real text through the generator's tokenizer"
    )

    sandbox = parser.add_argument_group("code tasks")
    sandbox.add_argument(
        "--sandbox",
        dest="command",
        type=shlex.split,
        help="your site's container command, ending in its Python (default: bubblewrap)",
    )
    sandbox.add_argument("--seconds", type=float, help="time limit per test (default: 20)")
    sandbox.add_argument("--memory-gib", metavar="GIB", type=float, help="memory per program (default: 6)")
    sandbox.add_argument("--workers", metavar="N", type=int, help="programs at once (default: one per core)")


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _option(key: str) -> str:
    return "--" + {"path": "data", "command": "sandbox", "text": "text-column"}.get(
        key, key.replace("_", "-")
    )


def _score(args: argparse.Namespace) -> None:
    from pydantic import ValidationError

    from flowlm.evaluation.scoring import score_file, summary_line
    from flowlm.evaluation.tasks import TaskConfig, check_task, load_task

    options = {**_given(args, _TASK_OPTIONS), "sandbox": _given(args, _SANDBOX_OPTIONS)}
    table = _given(args, _TABLE_OPTIONS)
    if args.data is not None:
        options["data"] = {"path": args.data, **table}
    elif table:
        raise FlowlmError(f"{_option(next(iter(table)))} goes with --data")
    try:
        config = TaskConfig.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise FlowlmError(f"{_option(str(problem['loc'][-1]))}: {problem['msg']}") from error
    if not args.samples.exists():
        raise FlowlmError(f"no such file: {args.samples}")
    check_task(config)
    print(summary_line(score_file(load_task(config), args.samples, args.out, settings={})))
