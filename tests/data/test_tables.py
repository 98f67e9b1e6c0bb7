import csv
import gzip
import io
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlm.data.tables import Table, check_table, declared_columns, read_rows, table_identity
from flowlm.errors import FlowlmError

ROWS = [
    {"question": 'Zoë says "hi", twice;\nwhy?', "answer": "007"},
    {"question": "Namibia's code?", "answer": "NA"},
    {"question": "2024-01-02", "answer": "1.50"},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
COMMIT = "0123456789abcdef0123456789abcdef01234567"


def as_csv(rows, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *(r.values() for r in rows)])
    return text.getvalue()


def as_parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def read(path, **options):
    return list(read_rows(Table(path=str(path), **options)))


SAVED = {
    "plain.jsonl": JSONL,
    "zipped.jsonl.gz": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL.replace('"question"', '"Question"'),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "array.json": "\ufeff\n" + json.dumps(ROWS, indent=2).replace('"1.50"', "1.50"),
    "plain.csv": as_csv(ROWS),
    "zipped.csv.gz": as_csv(ROWS),
    "excel.csv": "\ufeff" + as_csv(ROWS, (" Question", "ANSWER "), delimiter=";").replace("\n", "\r\n"),
    "hinted.csv": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "gaps.csv": "\n" + as_csv(ROWS).replace("NA\n", "NA\n\n,\n") + " \n",
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "plain.parquet": as_parquet(ROWS),
    "zipped.parquet.gz": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert read(save(tmp_path / name, SAVED[name])) == ROWS


CELLS = st.text(st.sampled_from('ab0.,;|"\t\n é\u2028'), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_cells_survive_any_dialect(tmp_path_factory, cells, separator, newline, quoting):
    rows = [{"question": question, "answer": answer} for question, answer in cells]
    text = as_csv(rows, delimiter=separator, quoting=quoting).replace("\n", newline)
    assert read(save(tmp_path_factory.getbasetemp() / "any.csv", text)) == rows


def test_nested_json_numbers_stay_numbers(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"id": 7, "tolerance": 1e-06, "inputs": [1.50, 2]}')
    assert read(path) == [{"id": 7, "tolerance": "1e-06", "inputs": [1.5, 2]}]


def test_a_file_without_a_header(shared_data):
    header = ["question", "A", "B", "C", "D", "answer"]
    rows = read(shared_data / "mmlu" / "test", split="test", header=header)
    assert len(rows) == 731
    assert {row["answer"] for row in rows} == set("ABCD")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": \n', r"a\.jsonl line 5: invalid JSON"),
        ("a.json", '[\n{"a": 1},\n]', r"a\.json line 3: invalid JSON"),
        ("a.json", '{\n "rows": []\n}', "one object a line"),
        ("a.jsonl", '"text"\n', "line 1: a row must be a JSON object"),
        ("a.csv", 'q,a\n"two\nlines",1\n1,000 eggs,2\n', "line 4 has 3 cells and the header 2"),
        ("a.csv", 'q,a\nfine,1\n"open,2\nnext,3\n', "line 3: unbalanced quotes"),
        ("a.csv", "q,Q\n1,2\n", "two columns are named 'q'"),
        ("a.csv", "q;a,b\n1;2\n", "set `separator`"),
        ("a.csv", "q,a\nZoë,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "q,a\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("a.parquet", "not parquet", r"cannot read .*a\.parquet"),
        ("a.xlsx", "", "a table must be"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(FlowlmError, match=message) as caught:
        read(save(tmp_path / name, content))
    assert "\n" not in str(caught.value)


def test_a_cut_off_archive_is_refused(tmp_path):
    path = save(tmp_path / "a.jsonl.gz", JSONL)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(FlowlmError, match="cannot read"):
        read(path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data/train.jsonl", "no such file"),
        ("*.csv", "no file matches"),
        (".", "holds no"),
        ("synthetic:arithmetics", "did you mean 'synthetic:arithmetic'"),
    ],
)
def test_absent_rows_are_found_without_reading(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FlowlmError, match=message):
        check_table(Table(path=path))


def test_globs_are_read_in_order_up_to_the_limit(tmp_path):
    for number in (2, 0, 1):
        save(tmp_path / f"part{number}.jsonl", json.dumps(ROWS[number]))
    assert read(tmp_path) == read(tmp_path / "part*.jsonl") == ROWS
    assert read(tmp_path / "part*.jsonl", limit=2) == ROWS[:2]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["train.jsonl", "test.jsonl"], {}, [0]),
        (["my_test.jsonl", "my_train.jsonl", ".hidden/train.jsonl"], {}, [1]),
        (["dev/a.jsonl", "test/a.jsonl", "test/b.jsonl"], {"split": "test"}, [1, 2]),
        (["train-00000-of-00001.jsonl", "train_5M-00000-of-00001.jsonl"], {}, [0]),
        (["main/train.jsonl", "socratic/train.jsonl"], {"name": "socratic"}, [1]),
    ],
)
def test_a_folder_gives_only_the_split_asked_for(tmp_path, names, options, expected):
    for number, name in enumerate(names):
        save(tmp_path / name, json.dumps({"number": number}))
    assert [row["number"] for row in read(tmp_path, **options)] == expected


def test_a_folder_of_test_files_is_not_a_training_set(tmp_path):
    save(tmp_path / "test.jsonl", JSONL)
    with pytest.raises(FlowlmError, match="has files for test but not 'train'"):
        read(tmp_path)


def test_identity_follows_content_not_place(tmp_path):
    def identity(path, **options):
        return table_identity(Table(path=str(path), **options), tmp_path / "cache")

    first = save(tmp_path / "a.jsonl", JSONL)
    original = identity(first)
    moved = first.rename(tmp_path / "b.jsonl")
    assert identity(moved) == original != identity(moved, limit=1)
    assert identity(save(moved, JSONL + JSONL)) != original
    assert identity("synthetic:arithmetic") != identity("synthetic:arithmetic", split="test")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`datasets` really loads the repository `org/set`, but from a folder."""
    import datasets

    repository = tmp_path / "repository"
    save(repository / "main" / "test.parquet", as_parquet(ROWS))
    save(
        repository / "README.md",
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: test, path: main/test.parquet}\n"
        "dataset_info:\n- config_name: main\n  features:\n  - {name: question, dtype: string}\n"
        "  - {name: answer, dtype: string}\n---\n",
    )

    def redirected(load):
        def from_folder(path, name, *, revision, **options):
            assert (path, revision) == ("org/set", COMMIT)
            return load(str(repository), name, cache_dir=str(tmp_path / "datasets"), **options)

        return from_folder

    for function in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, function, redirected(getattr(datasets, function)))
    return {"name": "main", "split": "test", "revision": COMMIT}


def test_hub_tables(hub):
    assert read("org/set", **hub) == ROWS
    assert read("org/set", limit=2, **hub) == ROWS[:2]
    assert declared_columns(Table(path="org/set", **hub)) == ["question", "answer"]
    with pytest.raises(FlowlmError, match=r"loading it from the Hub failed: .*train"):
        read("org/set", **{**hub, "split": "train"})


def test_a_pinned_hub_table_needs_no_network_or_heavy_import(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = f"""
import sys
from flowlm.data.tables import Table, check_table, table_identity
tables = [Table(path="org/set", revision=commit) for commit in ("{COMMIT}", "{COMMIT[::-1]}")]
check_table(tables[0])
print(len({{table_identity(table, None) for table in tables}}), {{"torch", "datasets"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2 set()\n"


def test_a_card_declares_nested_columns(hub, tmp_path):
    card = tmp_path / "repository" / "README.md"
    nested = "{name: translation, dtype: {translation: {languages: [de, en]}}}"
    card.write_text(card.read_text().replace("{name: answer, dtype: string}", nested))
    assert {"translation.de", "translation.en"} <= set(declared_columns(Table(path="org/set", **hub)))


def test_the_end_of_a_hub_table(hub):
    assert read("org/set", last=2, **hub) == ROWS[-2:]
    assert read("org/set", last=2, limit=1, **hub) == ROWS[-2:-1]
    assert read("org/set", all_but_last=2, **hub) == ROWS[:-2]
