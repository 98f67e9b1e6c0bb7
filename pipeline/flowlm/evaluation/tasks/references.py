"""Summaries and translations, by their overlap with a reference. Figures run from 0 to 100."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from flowlm.data.table_files import Row
from flowlm.data.tables import Table
from flowlm.evaluation.tasks.base import Problem
from flowlm.evaluation.tasks.measured import MeasuredTask, Measurement

_ROUGES = ("rouge1", "rouge2", "rougeL")


class Xsum(MeasuredTask):
    source = Table(path="EdinburghNLP/xsum", split="test")
    question_column, answer_column = "document", "summary"
    libraries = ("rouge-score", "nltk")

    def measure(self, responses: Sequence[Sequence[str]]) -> list[Measurement]:
        from nltk.stem.porter import PorterStemmer
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenize import tokenize

        # The library's own stemming, which takes most of its time, done once for each word.
        stemmer = SimpleNamespace(stem=cache(PorterStemmer().stem))
        scorer = RougeScorer(
            _ROUGES, tokenizer=SimpleNamespace(tokenize=lambda text: tokenize(text, stemmer))
        )
        measurements = []
        for summaries in responses:
            scores = map(scorer.score, (problem.answer for problem in self.problems), summaries)
            rows = [{name: 100.0 * score[name].fmeasure for name in _ROUGES} for score in scores]
            measurements.append(
                Measurement({name: fmean(row[name] for row in rows) for name in _ROUGES}, rows)
            )
        return measurements

    def _problem(self, problem_id: str, row: Row) -> Problem | None:
        # A user can mend an empty article in their own file, but not in the published one.
        if self.config.data is None and not row["document"].strip():
            return None
        return super()._problem(problem_id, row)


class Wmt14DeEn(MeasuredTask):
    source = Table(path="wmt/wmt14", name="de-en", split="test")
    question_column, answer_column = "translation.de", "translation.en"
    libraries = ("sacrebleu",)

    def measure(self, responses: Sequence[Sequence[str]]) -> list[Measurement]:
        from sacrebleu.metrics import BLEU

        references = [problem.answer for problem in self.problems]
        bleu = BLEU(lowercase=True, effective_order=True)
        measurements = []
        for translations in responses:
            pairs = zip(translations, references, strict=True)
            rows: list[dict[str, Any]] = [
                {"bleu": bleu.sentence_score(text, [reference]).score} for text, reference in pairs
            ]
            measurements.append(
                Measurement({"bleu": bleu.corpus_score(translations, [references]).score}, rows)
            )
        return measurements
