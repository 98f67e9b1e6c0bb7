import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from flowlm.config import build
from flowlm.data.text import TextSource
from flowlm.errors import FlowlmError
from flowlm.pretrained import Pretrained
from flowlm_prep import packing
from flowlm_prep.prepare import DataConfig, check_data
from prep.corpora import benchmark_of, losses, texts

CONFIGS = Path(__file__).parents[2] / "configs"
UNK, CLS, SEP, WORDS = 0, 1, 2, 1000


@pytest.fixture
def bench(bench):
    """Like BERT's, this tokenizer has no end-of-text token. The word "w7" is the id 7."""
    words = {"[UNK]": UNK, "[CLS]": CLS, "[SEP]": SEP, **{f"w{n}": n for n in range(3, WORDS)}}
    backend = Tokenizer(models.WordLevel(words, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = bench.folder / "words"
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    special = {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    bench.byte_tokenizer, bench.tokenizer = bench.tokenizer, Pretrained.find(str(folder))
    return bench


def text_file(bench, documents, name="corpus.txt"):
    (bench.folder / name).write_text("".join(" ".join(f"w{n}" for n in ids) + "\n" for ids in documents))
    return str(bench.folder / name)


def rows_of(tokens, split="train"):
    rows = tokens.splits[split].read(np.arange(len(tokens.splits[split])))
    assert set(rows.prompt_len) == {0}
    assert set(rows.total_len) == {tokens.canvas}
    assert tokens.report["rows"][split] == len(rows)
    return rows.ids.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_the_stream_cut_up_whatever_the_batch_and_shard(bench, monkeypatch, seed):
    rng = random.Random(seed)
    frame, separate, canvas = bool(seed & 1), bool(seed & 2), rng.randint(3, 12)
    shard_rows = rng.choice([2, 7, 1000])
    monkeypatch.setattr(packing, "_BATCH_CHARACTERS", rng.choice([1, 200, 10**6]))
    monkeypatch.setattr(packing, "_SHARD_TOKENS", shard_rows * canvas)
    documents = [rng.choices(range(3, WORDS), k=rng.randint(1, 25)) for _ in range(20)]
    sources = [text_file(bench, documents[:7], "a.txt"), text_file(bench, documents[7:], "b.txt")]
    tokens = bench.prepare(train=sources, canvas=canvas, packing={"frame": frame, "separate": separate})

    stream = [token for ids in documents for token in ids + [CLS] * separate]
    width, edge = canvas - 2 * frame, [CLS] * frame
    expected = [edge + stream[n * width : (n + 1) * width] + edge for n in range(len(stream) // width)]
    assert rows_of(tokens) == expected
    assert tokens.vocabulary.eos_id == CLS
    shard_sizes = [len(np.load(path)) for path in sorted(tokens.folder.glob("train-*.lengths.npy"))]
    assert shard_sizes == [len(expected[n : n + shard_rows]) for n in range(0, len(expected), shard_rows)]


@pytest.mark.parametrize(("separate", "expected"), [(True, "x-y.<|endoftext|>z"), (False, " x-y.\n z")])
def test_white_space_stays_only_where_nothing_else_parts_documents(bench, separate, expected):
    bench.tokenizer = bench.byte_tokenizer
    source = TextSource(
        path=bench.file([{"text": t} for t in (" x @-@ y . \n", "", " z \n")]), detokenizer="wiki"
    )
    tokens = bench.prepare(train=source, canvas=3, packing={"separate": separate})
    decoded = bench.tokenizer.tokenizer().decode([row[1] for row in rows_of(tokens)])
    assert decoded == expected + ("<|endoftext|>" if separate else "\n")
    assert losses(tokens) == {"blank": 1}


def test_validation_from_the_last_documents(bench):
    path = text_file(bench, [[n] for n in range(10, 20)])
    validation = {"source": {"path": path, "last": 4}, "max_rows": 3}
    tokens = bench.prepare(
        train={"path": path, "all_but_last": 4}, canvas=4, packing={}, validation=validation
    )
    assert rows_of(tokens) == [[CLS, n, CLS, CLS] for n in range(10, 16)]
    assert rows_of(tokens, "validation") == [[CLS, n, CLS, CLS] for n in range(16, 19)]


def test_a_validation_fraction_keeps_equal_documents_together(bench):
    path = text_file(bench, [[n] for n in range(3, WORDS)] * 2)
    tokens = bench.prepare(train=path, canvas=4, packing={}, validation={"fraction": 0.2, "max_rows": None})
    train, held_out = ({row[1] for row in rows_of(tokens, split)} for split in ("train", "validation"))
    assert sorted([*train, *held_out]) == list(range(3, WORDS))
    assert len(held_out) == pytest.approx(200, abs=40)


def test_weights_and_filters(bench):
    rows = [{"text": f"w{n}", "kind": "even" if n % 2 == 0 else "odd"} for n in range(4, WORDS)]
    source = {"path": bench.file(rows), "where": {"kind": "even"}, "weight": 2.25}
    copies = np.bincount([row[1] for row in rows_of(bench.prepare(train=source, canvas=4, packing={}))])
    assert set(copies[5::2]) == {0}
    assert set(copies[4::2]) == {2, 3}
    assert copies[4::2].mean() == pytest.approx(2.25, abs=0.06)


def test_the_folder_follows_what_changes_the_rows(bench):
    validation = text_file(bench, [[3] * 9], "valid.txt")
    data = {"train": text_file(bench, [[4] * 9]), "canvas": 4, "packing": {}, "validation": validation}
    first = bench.prepare(**data).folder
    assert bench.prepare([benchmark_of("b", ["w4 " * 9])], **data, prompt_template="{prompt}").folder == first
    assert bench.prepare(**data | {"validation": text_file(bench, [[3] * 9], "moved.txt")}).folder == first
    assert bench.prepare(**data | {"packing": {"frame": False}}).folder != first
    text_file(bench, [[5] * 10], "valid.txt")
    assert rows_of(bench.prepare(**data), "validation")[0] == [CLS, 5, 5, CLS]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"canvas": 64}, "data.train has fewer than the 62 tokens of one row"),
        ({"validation": {"fraction": 1e-9}}, "data.validation has fewer .* raise its fraction"),
        ({"validation": "absent.txt"}, "no such file or folder: absent.txt"),
        ({"train": "empty.txt"}, "empty.txt has no text"),
        ({"packing": None}, "corpus.txt line 1 is plain text.*data.packing"),
        ({"packing": None, "validation": "corpus.txt"}, "validation.source is read only with data.packing"),
        ({"train": {"path": "corpus.txt", "prompt": "a"}}, "`prompt` of corpus.txt is not read with"),
        ({"train": {"path": "a.csv", "text": "a"}, "packing": None}, "`text` of a.csv is read only with"),
        ({"train": {"path": "corpus.txt", "last": 1, "all_but_last": 1}}, "either `last` or `all_but_last`"),
    ],
)
def test_mistakes_are_named(bench, monkeypatch, changes, message):
    monkeypatch.chdir(bench.folder)
    text_file(bench, [[3] * 9])
    text_file(bench, [[]], "empty.txt")
    data = {"train": "corpus.txt", "canvas": 4, "packing": {}, **changes}
    with pytest.raises(FlowlmError, match=message):
        check_data(build(DataConfig, data, "data"))
        bench.prepare(**data)


def fragment(name):
    return yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())


@pytest.mark.parametrize(("name", "width"), [("lm1b", 126), ("openwebtext", 1022), ("openwebtext-t5", 1024)])
def test_shipped_text_corpora_keep_validation_apart(bench, name, width):
    data = fragment(f"data/{name}")["data"]
    (bench.folder / "corpus").mkdir()
    for source, word in ((data["train"], 3), (data["validation"]["source"], 4)):
        ends = {key: 2 for key in ("last", "all_but_last") if source.get(key) == 100_000}
        documents = [[3] * width] * 2 + [[4] * width] * 2 if ends else [[word] * width] * 2
        text_file(bench, documents, f"corpus/{source['split']}.txt")
        source |= {"path": str(bench.folder / "corpus"), **ends}
    tokens = bench.prepare(**data)
    for split, word in (("train", 3), ("validation", 4)):
        assert rows_of(tokens, split)[0].count(word) == width
        assert set(np.ravel(rows_of(tokens, split))) == {CLS, word}


def test_the_zero_shot_corpora_are_text_sources():
    corpora = fragment("task/zero-shot")["likelihood"].values()
    assert len({build(TextSource, corpus["data"]).path for corpus in corpora}) == 7


def test_translations_come_from_a_nested_column(bench):
    bench.tokenizer, data = bench.byte_tokenizer, fragment("data/wmt14-de-en")["data"]
    pairs = [("Guten Tag", "Good day"), ("x" * 65, "too long"), ("Ja", "Yes")]
    data["train"]["path"] = bench.file([{"translation": {"de": de, "en": en}} for de, en in pairs])
    assert texts(bench.prepare(**data)) == [("Guten Tag", " Good day"), ("Ja", " Yes")]


def test_long_articles_are_cut_and_keep_their_summary(bench):
    bench.tokenizer, data = bench.byte_tokenizer, fragment("data/xsum")["data"]
    data["train"]["path"] = bench.file([{"document": "x" * 1024 + "z" * 9, "summary": "Short."}])
    assert texts(bench.prepare(**data)) == [("x" * 1024, " Short.")]
