"""The corpus's distinct questions. Each is examined once, however many rows answer it."""

from array import array
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from flowlm_prep.decontamination import HeldOutIndex
from flowlm_prep.examples import Example
from flowlm_prep.groups import SimilarQuestions, find_groups
from flowlm_prep.similarity import collapsed, words_of


class Questions:
    def __init__(self, held_out: HeldOutIndex, *, group_similar: bool) -> None:
        self._held_out = held_out
        self._similar = SimilarQuestions() if group_similar else None
        self._numbers: dict[int, int] = {}
        self._unexamined: list[tuple[str, ...]] = []
        self._links: set[tuple[int, int]] = set()
        self._answers: dict[int, str] = {}
        self.caseless = array("Q")  # equal for questions that differ only in case
        self.disputed: set[int] = set()  # their rows disagree on the answer
        self.leaking: dict[int, str] = {}  # to the benchmark's name

    def add(self, examples: Sequence[Example]) -> list[int]:
        """The number of each example's question."""
        numbers = [self._number(example.prompt, example.parts) for example in examples]
        for number, example in zip(numbers, examples, strict=True):
            if example.origin and example.origin != example.prompt:
                self._links.add((number, self._number(example.origin, ())))
            answer = example.agreed_answer
            if answer is not None and self._answers.setdefault(number, answer) != answer:
                self.disputed.add(number)
        if self._unexamined:
            self._examine()
        return numbers

    def _number(self, prompt: str, parts: tuple[str, ...]) -> int:
        text = collapsed(prompt)
        number = self._numbers.setdefault(xxh3_64_intdigest(text.encode()), len(self._numbers))
        if number == len(self.caseless):
            self.caseless.append(xxh3_64_intdigest(text.lower().encode()))
            # Parts leave out the system prompt, which would make all chats look alike.
            self._unexamined.append((" ".join(parts), *parts) if len(parts) > 1 else parts or (text,))
        return number

    def _examine(self) -> None:
        first = len(self._numbers) - len(self._unexamined)
        wordings = [list(map(words_of, texts)) for texts in self._unexamined]
        self._unexamined = []
        numbers = [number for number, texts in enumerate(wordings, first) for _ in texts]
        names = self._held_out.match_questions([words for texts in wordings for words in texts])
        self.leaking.update((number, name) for number, name in zip(numbers, names, strict=True) if name)
        if self._similar is not None:
            self._similar.extend([texts[0] for texts in wordings])

    def groups(self) -> np.ndarray:
        return find_groups(len(self._numbers), self._links, self._similar)
