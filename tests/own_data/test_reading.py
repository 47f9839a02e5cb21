import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data import reading

ROWS = [
    ['He said "no", {twice}', "NA"],
    ["two\nlines; 007", "None"],
    ["{{ 1 }} é", "0"],
    ["x", "yes"],
]


def as_csv(rows=ROWS, header=("text", "kind"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def read(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [values for _, values in reading.read_columns(path, ["text", "kind"]) if any(values)]


OBJECTS = [{"text": text, "kind": 0 if kind == "0" else kind} for text, kind in ROWS]
SAVED = {
    "plain.csv": as_csv(),
    "excel.CSV": "\ufeff" + as_csv(delimiter=";").replace("\n", "\r\n"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "titled.csv": 'Tickets, by "text\nsep=,\n\n' + as_csv(header=(" Text ", "KIND")) + "\n,\n",
    "wider.csv": as_csv(
        [[1, kind + " ", text, ""] for text, kind in ROWS], ("", "kind", "text", "")
    ),
    "joined.csv": as_csv(ROWS[:2]) + as_csv(ROWS[2:]),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "list.json": json.dumps(OBJECTS, indent=2).replace('"text"', '"Text "'),
    "wrapped.json": json.dumps({"count": 4, "rows": OBJECTS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_values_as_typed(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_quotes_in_a_tsv_file_with_no_quoting_stay(tmp_path):
    rows = [['"It began well', "a"], ['"Jaws"', "b"], ['and ended"', "c"]]
    assert read(tmp_path / "a.tsv", "\n".join(map("\t".join, [("text", "kind"), *rows]))) == rows


def test_parquet_numbers_are_written_as_a_person_would(tmp_path):
    pq.write_table(
        pa.table({"Text": ["a", "b", "c"], "kind": [1.0, float("nan"), None]}),
        tmp_path / "a.parquet",
    )
    assert read(tmp_path / "a.parquet") == [["a", "1"], ["b", ""], ["c", ""]]


cell = st.text(' ,;"\n\t{}|a\\é', min_size=1, max_size=6).map(lambda text: f"<{text}>")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(cell, min_size=2, max_size=2), max_size=4), st.sampled_from(",;\t|"))
def test_any_cell_survives_any_delimiter(tmp_path, rows, delimiter):
    assert read(tmp_path / "any.csv", as_csv(rows, delimiter=delimiter)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "Report\ntxt;kind\na;b\n",
            "no column 'text'. It has 'txt', 'kind'. Did you mean 'txt'",
        ),
        ("a.csv", "", "no column 'text'"),
        ("a.csv", "text,kind,Text\na,b,c\n", "two columns"),
        ("a.csv", "text,kind\na,b\nwell, then,b\n", "row 3 .* 3 cells"),
        ("a.csv", 'text,kind\na,b\n"open,b\nc,d\n', "row 3 .* in quotes"),
        ("a.csv", "text,kind\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "text,kind\na,b\n".encode("utf-16"), "not UTF-8"),
        ("a.xlsx", "PK", "CSV UTF-8"),
        ("a.jsonl", '{"text": "a", "kind": "b"}\n{"text": \n', "Line 2"),
        ("a.jsonl", '{"text": ["a"], "kind": "b"}\n', "line 1 has a list"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n', "no column 'kind'"),
        ("a.json", '{"text": ["a"], "kind": ["b"]}', "list of objects"),
        ("a.jsonl", '{"text": "a\\ud83d", "kind": "b"}', "line 1 has half"),
        ("a.parquet", "text,kind", "Cannot read"),
        ("missing.csv", None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.write(b"\xff")
        file.truncate(reading.MOST_BYTES + 1)
    with pytest.raises(UsageError, match="past the limit"):
        read(tmp_path / "big.csv")
