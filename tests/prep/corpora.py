"""Small corpora, and a way to read prepared shards back as text."""

import json
import random
from pathlib import Path

import numpy as np
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from flowlm.pretrained import Pretrained
from flowlm_prep.prepare import Benchmark, DataConfig, HeldOut, prepare

EOS = "<|endoftext|>"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def unrelated_rows(count, seed=0):
    """Questions of twenty random words, so that none resembles another."""
    rng = random.Random(seed)
    questions = (" ".join(f"w{rng.randrange(10_000)}" for _ in range(20)) for _ in range(count))
    return [{"question": question, "answer": f"reply {n}"} for n, question in enumerate(questions)]


def benchmark_of(name, questions):
    items = [item if isinstance(item, HeldOut) else HeldOut(item) for item in questions]
    return Benchmark(name, repr(items), lambda: items)


def shipped_data(name, *paths):
    """A fragment of configs/data, with local files in place of its Hub sources."""
    data = yaml.safe_load((Path(__file__).parents[2] / "configs" / "data" / f"{name}.yaml").read_text())[
        "data"
    ]
    sources = [{**source, "path": str(path)} for source, path in zip(data["train"], paths, strict=True)]
    return {**data, "train": sources}


class Workbench:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(["Question: how many apples?\nAnswer: five apples"], trainer)
        backend.enable_truncation(8)  # Some published files ask for this, and it must not cut rows.
        (folder / "tokenizer").mkdir()
        backend.save(str(folder / "tokenizer" / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
        (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(settings))
        self.tokenizer = Pretrained.find(str(folder / "tokenizer"))

    def file(self, rows, name="rows.jsonl"):
        return write_rows(self.folder / name, rows)

    def prepare(self, benchmarks=(), **data):
        return prepare(DataConfig.model_validate(data), self.tokenizer, self.cache, benchmarks)


def texts(tokens, split="train"):
    """Each row's prompt and response, without the EOS that must end it."""
    decode = Tokenizer.from_file(str(tokens.tokenizer_folder / "tokenizer.json")).decode
    rows = tokens.splits[split].read(np.arange(len(tokens.splits[split])))
    pairs = []
    for ids, prompt_len, total_len in zip(rows.ids.tolist(), rows.prompt_len, rows.total_len, strict=True):
        assert ids[total_len - 1] == tokens.vocabulary.eos_id
        parts = ids[:prompt_len], ids[prompt_len : total_len - 1]
        pairs.append(tuple(decode(part, skip_special_tokens=False) for part in parts))
    return pairs


def losses(tokens, source=0):
    report = tokens.report["sources"][source]
    return {**report["set_aside"], **report["dropped"]}
