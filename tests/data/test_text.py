import gzip
import json

import pytest

from flowlm.data.detokenizers import detokenize
from flowlm.data.text import TextSource, read_documents
from flowlm.errors import FlowlmError

LINES = ["First line.\n", "  Zwölf, indented\u2028and one line still\n", "3\n"]
CLEAN = "".join(LINES)


def documents(path, **options):
    return list(read_documents(TextSource(path=str(path), **options)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.txt", CLEAN.encode()),
        ("WINDOWS.TXT", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.txt", CLEAN.replace("\n", "\r").encode()),
        ("blank-lines.txt", ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode()),
        ("unended.txt", CLEAN[:-1].encode()),
        ("joined.txt", b"".join(line.encode("utf-8-sig") for line in LINES)),
        ("packed.txt.gz", gzip.compress(CLEAN.encode())),
    ],
)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path / name) == LINES


def test_a_document_for_each_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf\r\nOne\r\n\r\nTwo\r\n\r\n")
    (tmp_path / "b.txt").write_text(" \n")
    (tmp_path / "c.txt").write_text("Three")
    assert documents(tmp_path, document="file") == ["One\n\nTwo\n", "Three\n"]


def test_a_note_beside_tables_is_not_data(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "kept"}')
    (tmp_path / "LICENSE.txt").write_text("MIT")
    assert documents(tmp_path) == ["kept"]


def test_a_title_is_not_taken_for_a_split(tmp_path):
    for title in ("night train", "harbour"):
        (tmp_path / f"{title}.txt").write_text(title)
    with pytest.raises(FlowlmError, match="only some files are named like a split"):
        documents(tmp_path)
    assert documents(tmp_path / "**" / "*.txt") == ["harbour\n", "night train\n"]


def test_the_last_documents_and_all_but_them_span_files(tmp_path):
    (tmp_path / "a.txt").write_text("0\n1\n2\n")
    (tmp_path / "b.txt").write_text("3\n\n4\n")
    assert documents(tmp_path, last=3) == ["2\n", "3\n", "4\n"]
    assert documents(tmp_path, all_but_last=3) == ["0\n", "1\n"]
    assert documents(tmp_path, last=5, limit=1) == ["0\n"]
    for options in ({"last": 6}, {"all_but_last": 5}):
        with pytest.raises(FlowlmError, match="has only 5 rows"):
            documents(tmp_path, **options)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"Text": " a\r\nb ", "content": "other"}, {}, [" a\nb "]),
        ({"article": "a", "abstract": "b"}, {}, ["a"]),
        ({"text": "a", "Body": "b"}, {"text": "BODY"}, ["b"]),
        ({"text": None}, {}, []),
        ({"text": "half \ud83d"}, {}, ["half ?"]),
        ({"article": "a", "content": "b"}, {}, "line 1 has no usual text column; .*: article, content"),
        ({"body": "a"}, {"text": "bdy"}, "line 1 has no column 'bdy'.*body"),
        ({"text": ["a"]}, {}, "line 1: column 'text' holds a list"),
    ],
)
def test_the_text_column(tmp_path, row, options, expected):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps(row))
    if isinstance(expected, list):
        assert documents(path, **options) == expected
    else:
        with pytest.raises(FlowlmError, match=expected):
            documents(path, **options)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("wiki", " = = = Life = = = \n", " === Life ===\n"),
        ("wiki", "a well @-@ off 1 @,@ 200 @.@ 5 ; so , yes . \n", "a well-off 1,200.5; so, yes.\n"),
        ("wiki", 'he ( a [ b ] { c } ) said " go on " at 5 ° C', 'he (a [b] {c}) said "go on" at 5°C'),
        ("wiki", "the boys ' N hats", "the boys' 1 hats"),
        ("wiki", "Ann 's hat", "Ann's hat"),
        ("ptb", "it is n't <unk> 's $ N N N a \\/ b # N .", "it isn't ?'s $1 1 1 a / b #1 ."),
        ("ptb", "the firms ' aim \n next", "the firms' aim\nnext"),
        (
            "lm1b",
            "He 's at http : / / a.b , and / or ( not ) here .",
            "He's at http://a.b, and/or (not) here.",
        ),
        ("lm1b", 'It was " fine " for $ 5 or £ 4 ! Why ?', 'It was "fine" for $5 or £4! Why?'),
        ("lm1b", "Stop . Go on . Then [ x ] ; y", "Stop . Go on. Then [x]; y"),
        ("lambada", " “Yes,” she said ", '\n"Yes," she said'),
        ("wiki+lm1b", "x @-@ ray and / or gamma .", "x-ray and/or gamma."),
    ],
)
def test_detokenizers(name, text, expected):
    assert detokenize(text, name) == expected
