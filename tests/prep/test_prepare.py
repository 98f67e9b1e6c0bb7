import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from flowlm.errors import FlowlmError
from flowlm.pretrained import Pretrained
from flowlm_prep import sharding, spool
from flowlm_prep.prepare import Benchmark, DataConfig, check_data, tokens_folder
from prep.corpora import EOS, benchmark_of, losses, texts, unrelated_rows

BARE = {"prompt_template": "{prompt}", "response_template": "{response}"}


def test_rows_are_the_templates_filled_and_one_eos(bench):
    rows = [
        {"question": " how many {response}? ", "answer": "five\r\napples"},
        {"question": "x", "answer": 7},
    ]
    assert texts(bench.prepare(train=bench.file(rows))) == [
        ("Question: how many {response}?\nAnswer:", " five\napples"),
        ("Question: x\nAnswer:", " 7"),
    ]


def test_a_spreadsheet_export_gives_the_same_shards(bench):
    clean = bench.file([{"question": "a, b\nc", "answer": "007"}, {"question": "d", "answer": "1.50"}])
    export = bench.folder / "export.csv"
    export.write_bytes('\ufeffQuestion;ANSWER\r\n"a, b\r\nc";007\r\n;\r\n\r\nd ; 1.50\r\n'.encode())
    first, second = (bench.prepare(train=path).splits["train"] for path in (clean, str(export)))
    assert first.checksum == second.checksum


def test_a_token_never_spans_prompt_and_response(bench):
    tokens = bench.prepare(
        train=bench.file([{"question": "how many", "answer": "five apples"}]),
        prompt_template="{prompt}\nAnswer: ",
        response_template="{response}",
    )
    assert texts(tokens) == [("how many\nAnswer: ", "five apples")]
    [(warning, count)] = tokens.report["warnings"].items()
    assert count == 1 and "trailing space" in warning


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_published_tokenizers_agree_with_transformers(bench, name):
    try:
        bench.tokenizer = Pretrained.find(name)
    except FlowlmError as error:
        pytest.skip(str(error))
    rows = [{"question": "Is 12 > 3?", "answer": "Yes, by 9.\n#### 9"}, {"question": "Set?", "answer": "{1}"}]
    tokens = bench.prepare(train=bench.file(rows))
    stored, tokenizer = tokens.splits["train"].read(np.arange(2)), bench.tokenizer.tokenizer()
    for number, row in enumerate(rows):
        prompt = tokenizer.encode(f"Question: {row['question']}\nAnswer:", add_special_tokens=False)
        response = tokenizer.encode(f" {row['answer']}", add_special_tokens=False)
        assert stored.prompt_len[number] == len(prompt)
        assert stored.ids[number, : stored.total_len[number]].tolist() == [
            *prompt,
            *response,
            tokenizer.eos_token_id,
        ]
    unspelt = {"rows hold characters that the tokenizer cannot spell": 1} if "t5" in name else {}
    assert tokens.report["warnings"] == unspelt


def test_unfit_rows_are_dropped_counted_and_printed(bench, capsys):
    fit = [("1234", "12345"), ("1", "12345678")]
    unfit = [("12345", "1"), ("1234", "123456"), ("", "1"), ("1", None), ("1", f"1{EOS}2"), ("1", "\ud83d")]
    path = bench.file([{"prompt": prompt, "response": response} for prompt, response in unfit + fit])
    tokens = bench.prepare(train=path, canvas=10, max_prompt_tokens=4, max_dropped=1, **BARE)
    assert texts(tokens) == fit
    assert losses(tokens) == {
        "prompt too long": 1,
        "longer than the canvas": 1,
        "empty prompt": 1,
        "empty response": 1,
        "end-of-text token inside the response": 1,
        "broken Unicode": 1,
    }
    printed = capsys.readouterr().err
    assert "read 8, dropped 6, kept 2" in printed and "1 prompt too long" in printed


def test_dropping_most_rows_stops_and_leaves_nothing(bench):
    path = bench.file([*unrelated_rows(3), {"question": "a", "answer": "b"}])
    with pytest.raises(FlowlmError, match=r"3 of 4 rows would be dropped \(3 longer .* raise data\.canvas"):
        bench.prepare(train=path, canvas=20)
    assert not [path for path in bench.cache.glob("*tokens-*") if path.is_dir()]


def test_filters_take_numbers_from_json_or_text(bench):
    cells = [(5, 0.9), ("5", "1.0"), (5, "0.89"), (55, 1)]
    rows = [
        {"prompt": n, "response": "x", "Level": level, "score": score}
        for n, (level, score) in enumerate(cells)
    ]
    source = {"path": bench.file(rows), "where": {"level": 5}, "at_least": {"Score": 0.9}}
    assert texts(bench.prepare(train=source, **BARE)) == [("0", "x"), ("1", "x")]


def test_weights_repeat_and_subsample(bench):
    often, rarely = unrelated_rows(40, seed=1), unrelated_rows(40, seed=2)
    sources = [{"path": bench.file(often, "a.jsonl"), "weight": 2.5}]
    sources += [{"path": bench.file(rarely, "b.jsonl"), "weight": 0.25}]
    seen = Counter(prompt for prompt, _ in texts(bench.prepare(train=sources, **BARE)))
    assert Counter(seen[row["question"]] for row in often) == {2: 20, 3: 20}
    assert Counter(seen[row["question"]] for row in rarely) == {0: 30, 1: 10}


def test_validation_takes_whole_problem_groups(bench):
    rows = []
    for problem, (row, reworded) in enumerate(zip(unrelated_rows(100), unrelated_rows(100, 1), strict=True)):
        question = row["question"]
        for wording in (question, question, question.upper(), "new " + question.split(" ", 1)[1]):
            rows.append({"question": wording, "answer": problem, "original": ""})
        rows.append({"question": reworded["question"], "answer": problem, "original": question})
    source = {"path": bench.file(rows), "origin": "original"}
    tokens = bench.prepare(train=source, validation={"fraction": 0.2, "max_rows": 15})
    trained, held = (
        Counter(answer for _, answer in texts(tokens, split)) for split in ("train", "validation")
    )
    assert list(trained.values()) == [5] * 80
    assert list(held.values()) == [1] * 15
    assert not trained.keys() & held.keys()
    assert losses(tokens) == {"in a validation group": 100}


def test_validation_of_one_big_group_says_what_to_do(bench):
    stem = unrelated_rows(1)[0]["question"]
    path = bench.file([{"question": f"{stem} {n}", "answer": n} for n in range(20)])
    with pytest.raises(FlowlmError, match=r"data\.group_similar=false"):
        bench.prepare(train=path, validation={})
    assert bench.prepare(train=path, validation={}, group_similar=False).report["rows"] == {
        "train": 18,
        "validation": 2,
    }


def test_shards_do_not_depend_on_batching(bench, monkeypatch):
    rows = unrelated_rows(50) * 3
    data = {"train": {"path": bench.file(rows), "weight": 0.8}, "validation": {"fraction": 0.2}}
    benchmarks = [benchmark_of("exam", [rows[30]["question"]])]

    def checksums():
        return {name: split.checksum for name, split in bench.prepare(benchmarks, **data).splits.items()}

    expected = checksums()
    shutil.rmtree(bench.cache)
    monkeypatch.setattr(sharding, "_BATCH_ROWS", 7)
    monkeypatch.setattr(spool, "_BLOCK_ROWS", 11)
    assert checksums() == expected


def counted_benchmark():
    loads = []
    return Benchmark("exam", "v1", lambda: loads.append(1) or []), loads


@pytest.mark.parametrize(
    "victim", ["train-00000.ids.npy", "manifest.json", "response_tokens.npy", "tokenizer/tokenizer.json"]
)
def test_only_damage_causes_a_rebuild(bench, victim):
    benchmark, builds = counted_benchmark()
    path = bench.file(unrelated_rows(5))
    expected = texts(bench.prepare([benchmark], train=path))
    damaged = bench.prepare([benchmark], train=path).folder / victim
    assert len(builds) == 1
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert texts(bench.prepare([benchmark], train=path)) == expected
    assert len(builds) == 2


def test_two_runs_that_share_a_cache_build_once(bench):
    benchmark, builds = counted_benchmark()
    path, start = bench.file(unrelated_rows(200)), threading.Barrier(2)

    def run(_):
        start.wait()
        return len(bench.prepare([benchmark], train=path).splits["train"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == [200, 200]
    assert len(builds) == 1


def test_the_folder_is_named_after_what_affects_the_shards(bench):
    def folder(benchmark="v1", **data):
        config = DataConfig.model_validate({"train": path, **data})
        return tokens_folder(
            config, bench.tokenizer, bench.cache, [Benchmark("exam", benchmark, pytest.fail)]
        )

    path = bench.file(unrelated_rows(5))
    assert folder() == folder(train=[bench.file(unrelated_rows(5), "copy.jsonl")]) == folder(max_dropped=0.9)
    assert folder("v1", decontaminate=False) == folder("v2", decontaminate=False)
    changes = [
        {},
        {"benchmark": "v2"},
        {"decontaminate": False},
        {"canvas": 64},
        {"max_prompt_tokens": 9},
        {"prompt_template": "{prompt}"},
        {"validation": {}},
        {"train": bench.file(unrelated_rows(6), "other.jsonl")},
        *(
            {"train": {"path": path, **change}}
            for change in ({"limit": 2}, {"weight": 2}, {"format": "python"})
        ),
    ]
    folders = {folder(**change) for change in changes}
    (Path(bench.tokenizer.name) / "tokenizer_config.json").write_text("{}")
    assert len(folders | {folder()}) == len(changes) + 1


@pytest.mark.parametrize(
    ("rows", "source", "message"),
    [
        ([], {}, "has no rows"),
        (
            [{"question": 1, "answer": 2}],
            {"prompt": "qestion"},
            "no column 'qestion'; did you mean 'question'",
        ),
        ([{"question": 1, "answer": 2}], {"where": {"kind": "a"}}, "line 1 has no column 'kind'"),
        ([{"a": 1, "b": 2}], {}, "no usual pair of columns.* a, b"),
        ([{"instruction": 1, "input": 2, "output": 3}], {}, "input/output or instruction/output"),
        ([{"prompt": 1, "response": 2, "messages": []}], {}, "prompt/response or messages"),
        ([{"question": 1, "choices": [1, 2], "answer": 0}], {}, "format: multiple_choice"),
        ([{"question": [1], "answer": 2}], {}, "line 1: column 'question' holds a list"),
        ([{"messages": "hello"}], {}, "line 1: column 'messages' must hold a list"),
    ],
)
def test_bad_corpora_are_refused_up_front(bench, rows, source, message):
    with pytest.raises(FlowlmError, match=message):
        check_data(DataConfig.model_validate({"train": {"path": bench.file(rows), **source}}))


def test_later_faults_name_their_cause(bench):
    rows = unrelated_rows(2)
    with pytest.raises(FlowlmError, match="line 3 has no column 'answer'"):
        bench.prepare(train=bench.file([*rows, {"question": "?"}]))
    with pytest.raises(FlowlmError, match=r"no row passes the filters \(2 not selected by answer\)"):
        bench.prepare(train={"path": bench.file(rows), "where": {"answer": "other"}})


@pytest.mark.parametrize(
    ("data", "key"),
    [
        ({"train": {"path": "a.csv", "wieght": 2}}, ("train", "wieght")),
        ({"train": ["a.csv", {"path": "a.csv", "weight": 0}]}, ("train", 1, "weight")),
        ({"train": {"path": "a.csv", "answer": "ignored"}}, ("train",)),
        ({"train": []}, ("train",)),
        ({"train": "a.csv", "prompt_template": "Q: {question}"}, ("prompt_template",)),
    ],
)
def test_a_wrong_setting_is_one_error_at_its_key(data, key):
    with pytest.raises(ValidationError) as caught:
        DataConfig.model_validate(data)
    assert [error["loc"] for error in caught.value.errors()] == [key]
