"""Finding benchmark questions and solutions in training rows."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence

from rensa import RMinHash, RMinHashLSH

from flowlm.evaluation.tasks.programs import parse_program
from flowlm_prep.held_out import Benchmark, HeldOut
from flowlm_prep.similarity import Words, leaks, minhashes, shingles, spellings

# The faintest match is a six-word question with two words changed: it shares 3 of 11 word pairs.
# With bands of two hashes, that is missed once in 20,000 times.
_PERMUTATIONS, _BANDS, _LEAST_SIMILARITY = 256, 128, 0.15

_DOCSTRING = re.compile(r"(\"\"\"|''')(.*?)\1", re.DOTALL)
_ASSERT_LINE = re.compile(r"^[ \t]*assert\b.*$", re.MULTILINE)
_EXAMPLES = re.compile(r"\n(?:[^\n]{0,50}:\s*\n)?[ \t]*(?:assert\b|>>>).*", re.DOTALL)
_FUNCTION_NAME = re.compile(r"^def[ \t]+(\w+)", re.MULTILINE)


def _wordings(item: HeldOut) -> Iterator[str]:
    """A code task also leaks as its docstring, or as the description without the examples."""
    yield item.question
    if item.solution is not None:
        for text in [match[2] for match in _DOCSTRING.finditer(item.question)] or [item.question]:
            yield from (text, _ASSERT_LINE.sub("", text), _EXAMPLES.sub("", text))


def _word_pair_hashes(texts: Sequence[Words]) -> list[RMinHash]:
    return minhashes([shingles(["^", *words, "$"], 2) for words in texts], _PERMUTATIONS)


def _syntax(program: str) -> str | None:
    """A program without its layout, comments and docstrings."""
    tree = parse_program(program)
    if tree is None:
        return None
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef)
            and ast.get_docstring(node) is not None
        ):
            del node.body[0]
    return ast.dump(tree)


class HeldOutIndex:
    """MinHash proposes the few benchmark questions that resemble a text, and `leaks` decides."""

    def __init__(self, benchmarks: Sequence[Benchmark]) -> None:
        questions: dict[tuple[str, ...], str] = {}
        self._programs: dict[str, str] = {}
        self._function_names: set[tuple[str, ...]] = set()
        for benchmark in sorted(benchmarks, key=lambda benchmark: benchmark.name):
            for item in benchmark.load():
                for words in itertools.chain.from_iterable(map(spellings, _wordings(item))):
                    questions.setdefault(tuple(words), benchmark.name)
                if item.solution and (syntax := _syntax(item.solution)):
                    self._programs.setdefault(syntax, benchmark.name)
                    self._function_names.add(tuple(_FUNCTION_NAME.findall(item.solution)))
        self._questions = list(questions.items())
        self._hashes = _word_pair_hashes(list(questions))
        self._lsh = RMinHashLSH(_LEAST_SIMILARITY, _PERMUTATIONS, _BANDS)
        self._lsh.insert_many(self._hashes)

    def match_questions(self, texts: Sequence[Words]) -> list[str | None]:
        """For each text, the name of a benchmark that it leaks."""
        if not self._questions:
            return [None] * len(texts)
        return list(map(self._near, texts, _word_pair_hashes(texts)))

    def _near(self, words: Words, hashes: RMinHash) -> str | None:
        found = ((hashes.jaccard(self._hashes[i]), i) for i in self._lsh.query(hashes))
        similar = sorted((pair for pair in found if pair[0] >= _LEAST_SIMILARITY), reverse=True)
        candidates = (self._questions[i] for _, i in similar)
        return next((name for held_out, name in candidates if leaks(words, held_out)), None)

    def match_solution(self, response: str) -> str | None:
        """The name of a benchmark that has this program as a solution."""
        # Comparing function names first spares nearly every row the parser.
        if self._programs and tuple(_FUNCTION_NAME.findall(response)) in self._function_names:
            return self._programs.get(_syntax(response) or "")
        return None
