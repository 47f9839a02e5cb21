import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data import file_access
from lm_eval_icl_select.own_data.columns import Columns
from lm_eval_icl_select.own_data.reading import detect_options, read_columns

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
    wanted = Columns(path, ["text", "kind"])
    return [values for _, values in read_columns(wanted, detect_options(wanted)) if any(values)]


def as_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def as_workbook(hidden=(), **sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


OBJECTS = [{"text": text, "kind": 0 if kind == "0" else kind} for text, kind in ROWS]
FRAME = pd.DataFrame(OBJECTS, index=[10, 2, 33, 4])
SHEET = [["text", "kind"], *ROWS]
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
    "described.json": json.dumps({"columns": ["text", "kind"], "data": OBJECTS}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{
        f"{orient}.json": FRAME.to_json(orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "windows.csv": as_csv(lineterminator="\r\n").encode("cp1252"),
    "unicode.txt": as_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "no_mark.txt": as_csv(delimiter="\t").encode("utf-16-le"),
    "huge.csv": as_csv([[*row, "long, " * 40_000] for row in ROWS], ("text", "kind", "page")),
    "a.csv.gz": gzip.compress(as_csv().encode("cp1252")),
    "a.tsv.bz2": bz2.compress(as_csv(delimiter="\t").encode("utf-16")),
    "a.json.XZ": lzma.compress(FRAME.to_json().encode()),
    "a.csv.zst": pa.compress(as_csv().encode(), "zstd", asbytes=True),
    "a.csv.zip": as_zip({"a": as_csv()}),
    "mac [1].zip": as_zip({"__MACOSX/d/._b.csv": "x", "d/": "", "d/b.csv": as_csv()}),
    "plain.xlsx": as_workbook(rows=SHEET),
    "titled.xlsx": as_workbook(
        hidden=["old"],
        notes=[["text", "is what was asked"]],
        old=[["text", "kind"], ["stale", "row"]],
        rows=[["Tickets"], [], *([None, *row] for row in SHEET), [None, None, None, "a note"]],
    ),
    "workbook.zip": as_zip({"a.xlsx": as_workbook(rows=SHEET)}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_values_as_typed(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_quotes_in_a_tsv_file_with_no_quoting_stay(tmp_path):
    rows = [['"It began well', "a"], ['"Jaws"', "b"], ['and ended"', "c"]]
    assert read(tmp_path / "a.tsv", "\n".join(map("\t".join, [("text", "kind"), *rows]))) == rows


def test_workbook_cells_are_read_as_excel_shows_them(tmp_path):
    cells = {
        "1": 1.0,
        "0.3": 0.1 + 0.2,
        "007": "007",
        "TRUE": True,
        "2024-03-01": datetime.date(2024, 3, 1),
        "2024-03-01 09:30:00": datetime.datetime(2024, 3, 1, 9, 30),
        "#DIV/0!": "#DIV/0!",
        "two\nlines": "two_x000D_\nlines",
    }
    content = as_workbook(rows=[["text", "kind"], *(["a", value] for value in cells.values())])
    assert [kind for _, kind in read(tmp_path / "a.xlsx", content)] == list(cells)


def test_a_workbook_that_understates_its_size_is_read_whole(tmp_path):
    with zipfile.ZipFile(io.BytesIO(as_workbook(rows=SHEET))) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet2.xml"
    assert b"A1:B5" in parts[name]
    parts[name] = parts[name].replace(b"A1:B5", b"A1:B2")
    assert read(tmp_path / "a.xlsx", as_zip(parts)) == ROWS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "The café was shut"),
        ("cp1252", "Grüße aus Köln"),
        ("cp1252", "Extra jalapeño"),
        ("cp1252", "¿Dónde está mi pedido?"),
        ("cp1252", "It says \u201cpaid\u201d and it isn\u2019t"),
        ("cp1252", "Où est ma facture de 20 € ?"),
        ("cp1252", "A naïve £5 bet"),
        ("cp1252", "Não há informação"),
        ("utf-8", "One é"),
        ("utf-8", "€"),
        ("utf-8", "a → b"),
    ],
)
def test_one_row_that_is_not_ascii_is_decoded_correctly_however_late(tmp_path, encoding, text):
    rows = [*[["an ordinary line of English", "a"]] * 8_000, [text, "b"]]
    assert read(tmp_path / "a.csv", as_csv(rows).encode(encoding))[-1] == [text, "b"]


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
        ("a.csv", "text,kind\ncafé,a\nthé,b\n".encode() + b"caf\xe9,c", "Most of .* is UTF-8"),
        ("a.csv", as_csv([["包裹还没有到请给我退款", "差评"]] * 9).encode("gbk"), "--encoding"),
        ("a.xls", "old", "must end in one of .*xlsx"),
        ("a.xlsx", "text,kind", "Cannot read"),
        ("a.xlsx", as_zip({"a.txt": "no workbook"}), "Cannot read"),
        ("a.xlsx", as_workbook(rows=[["txt", "kind"]]), "Did you mean 'txt'"),
        ("a.csv.gz", gzip.compress(as_csv().encode())[:-12], "Cannot read"),
        ("a.csv.xz", "text,kind", "Cannot read"),
        ("a.zip", as_zip({"a.csv": as_csv(), "b.csv": as_csv()}), "holds 2 files"),
        ("a.json", FRAME.to_json(orient="values"), "item 1 is not an object"),
        ("a.json", FRAME.rename(columns={"text": "txt"}).to_json(), "Did you mean 'txt'"),
        ("a.jsonl", '{"text": "a", "kind": "b"}\n{"text": \n', "Line 2"),
        ("a.jsonl", '{"text": ["a"], "kind": "b"}\n', "line 1 has a list"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n', "no column 'kind'"),
        ("a.json", '{"text": "a", "kind": "b"}', "list of objects"),
        ("a.jsonl", '{"text": "a\\ud83d", "kind": "b"}', "line 1 has half"),
        ("a.parquet", "text,kind", "Cannot read"),
        ("missing.csv", None, "No such file"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.write(b"\xff")
        file.truncate(file_access.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="past the limit"):
        read(tmp_path / "big.csv")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.xlsx"])
def test_the_limit_holds_for_the_decompressed_content(tmp_path, monkeypatch, name):
    rows = [[f"{number} {'long ' * 1_000}", "a"] for number in range(20)]
    content = {
        "a.csv.gz": gzip.compress(as_csv(rows).encode()),
        "a.zip": as_zip({"a.csv": as_csv(rows)}),
        "a.xlsx": as_workbook(rows=[["text", "kind"], *rows]),
    }[name]
    monkeypatch.setattr(file_access, "MAX_BYTES", 50_000)
    assert len(content) < file_access.MAX_BYTES
    with pytest.raises(UsageError, match="past the limit"):
        read(tmp_path / name, content)
