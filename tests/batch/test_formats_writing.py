import itertools
import resource
import signal
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.core.findings import MoorageError
from moorage.tables.files import open_table, require_writable, write_table
from moorage.tables.formats import xlsx_writer
from moorage.tables.table import AddedColumn

SUFFIXES = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


@dataclass
class InMemory:
    columns: tuple
    cells: list

    def rows(self):
        return iter(self.cells)


def column(*cells):
    return InMemory(("id", "text"), [[str(n), cell] for n, cell in enumerate(cells)])


def copy(source, path, answer="ok", kind="text"):
    write_table(
        path, source, [AddedColumn("output", kind)], ([*row, answer] for row in source.rows())
    )
    return open_table(path)


def texts(table):
    return [row[1] for row in table.rows()]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(SUFFIXES, repeat=2)))
def test_any_format_to_any_format(tmp_path, first, second):
    cells = ["007", "12345678901234567890", ' a,"b"\r\nc\rd ', "é😀\x01_x0041_", "<r>x</r>", "-5"]
    source = column(*cells)
    write_table(tmp_path / f"a.{first}", source, [], source.rows())
    result = copy(open_table(tmp_path / f"a.{first}"), tmp_path / f"b.{second}")
    assert result.columns == ("id", "text", "output")
    assert [list(row) for row in result.rows()] == [[*row, "ok"] for row in source.cells]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=30)
@given(st.lists(st.text().map("a{}".format), min_size=1, max_size=5))
def test_any_text_comes_back(tmp_path_factory, suffix, cells):
    assert texts(copy(column(*cells), tmp_path_factory.getbasetemp() / f"out.{suffix}")) == cells


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_lone_surrogate_stays_visible(tmp_path, suffix):
    expected = "a\ud83d" if suffix == "jsonl" else "a\\ud83d"
    assert texts(copy(column("a\ud83d"), tmp_path / f"out.{suffix}")) == [expected]


def test_formulas_stay_text_and_escapes_do_not_pile_up(tmp_path):
    risky, numbers = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1"], ["-5", "+3.2", "-1,5"]
    source = InMemory(("id", "=text"), column(*risky, *numbers).cells)
    twice = copy(copy(source, tmp_path / "a.csv"), tmp_path / "b.csv")
    assert twice.columns[1] == "'=text"
    assert texts(twice) == ["'" + cell for cell in risky] + numbers
    assert texts(copy(source, tmp_path / "a.xlsx")) == risky + numbers
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert {(cell.data_type, cell.quotePrefix) for cell in sheet["B"][:7]} == {("s", True)}


def test_a_csv_keeps_its_style(tmp_path):
    (tmp_path / "in.csv").write_bytes("a;b\r\né;1,5\r\n".encode("cp1252"))
    copy(open_table(tmp_path / "in.csv"), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == "a;b;output\r\né;1,5;ok\r\n".encode("utf-8-sig")


def test_json_keeps_types_spellings_and_absent_keys(tmp_path):
    lines = ['{"a": 1.10, "b": null', '{"a": [0.12345678901234567890, true], "c": {"d": 1e400}']
    (tmp_path / "in.jsonl").write_text("".join(line + "}\n" for line in lines))
    copy(open_table(tmp_path / "in.jsonl"), tmp_path / "out.jsonl", answer=None)
    expected = "".join(line + ', "output": null}\n' for line in lines)
    assert (tmp_path / "out.jsonl").read_text() == expected


def test_parquet_keeps_its_types(tmp_path):
    count = 9000
    original = pa.table(
        {
            "small": pa.array(range(count), pa.int16()),
            "at": pa.array(range(count), pa.timestamp("ns", "UTC")),
            "price": pa.array([Decimal("1.10")] * count),
            "label": pa.array(["a"] * count).dictionary_encode(),
            "map": pa.array([[("k", 1)]] * count, pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(original, tmp_path / "in.parquet", row_group_size=700)
    copy(open_table(tmp_path / "in.parquet"), tmp_path / "out.parquet", [0.5], "vector")
    result = pq.read_table(tmp_path / "out.parquet")
    assert result.drop_columns("output").equals(pq.read_table(tmp_path / "in.parquet"))
    assert result["output"].to_pylist() == [[0.5]] * count


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1] * 9000 + [1.5], [1, 1.5]),
        ([None] * 9000 + [date(2024, 5, 1)], [None, date(2024, 5, 1)]),
        ([2**60 + 1] * 9000 + [1.5], [str(2**60 + 1), "1.5"]),
        ([1, 2**70], ["1", str(2**70)]),
        ([1.5, True], ["1.5", "true"]),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}']),
        ([{}, {}], ["{}", "{}"]),
        ([date(2024, 5, 1), datetime(2024, 5, 1, 9)], ["2024-05-01", "2024-05-01T09:00:00"]),
    ],
)
def test_a_parquet_column_gets_a_type_that_changes_no_cell(tmp_path, cells, expected):
    result = texts(copy(column(*cells), tmp_path / "out.parquet"))
    assert [result[0], result[-1]] == expected


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_repeated_names_are_numbered(tmp_path, suffix):
    result = copy(InMemory(("a", "a", "a_2"), [[1, 2, 3]]), tmp_path / f"out.{suffix}")
    assert result.columns == ("a", "a_3", "a_2", "output")


def test_xlsx_keeps_numbers_and_dates_that_it_can_hold(tmp_path):
    kept = [5, 0.1 + 0.2, True, date(2024, 5, 1), datetime(2024, 5, 1, 9, 30)]
    spelled = [2**60, date(1850, 1, 1), datetime(2024, 5, 1, tzinfo=UTC), float("inf")]
    expected = [*kept, str(2**60), "1850-01-01", "2024-05-01T00:00:00+00:00", "inf"]
    assert texts(copy(column(*kept, *spelled), tmp_path / "out.xlsx")) == expected


def test_xlsx_keeps_number_formats(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["code", "share"])
    book.active.append([7, 0.25])
    book.active["A2"].number_format, book.active["B2"].number_format = "000", "0%"
    book.save(tmp_path / "in.xlsx")
    copy(open_table(tmp_path / "in.xlsx"), tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2][:2]
    assert [(cell.value, cell.number_format) for cell in cells] == [(7, "000"), (0.25, "0%")]


def test_a_long_xlsx_cell_continues_in_further_columns(tmp_path):
    result = copy(column(text := "😀" * 40_000), tmp_path / "out.xlsx")
    assert result.columns[3:] == ("text (part 2)", "text (part 3)")
    [(_, first, _, *rest)] = result.rows()
    assert first + "".join(rest) == text


def test_rows_beyond_a_sheet_continue_on_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_writer, "MAX_ROWS", 3)
    copy(column(*"abcd"), tmp_path / "out.xlsx")
    sheets = openpyxl.load_workbook(tmp_path / "out.xlsx")
    found = [[cell.value for cell in sheet["B"]] for sheet in sheets]
    assert found == [["text", "a", "b"], ["text", "c", "d"]]


@pytest.mark.parametrize("name", ["out.xls", "out", "missing/out.csv", "folder.csv"])
def test_an_impossible_output_is_refused(tmp_path, name):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(MoorageError, match=r"table-format|table-not-written"):
        require_writable(tmp_path / name)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, suffix):
    (path := tmp_path / f"out.{suffix}").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(MoorageError) as raised:
            copy(column("a"), path, answer="x" * (300 if suffix in SUFFIXES[:3] else 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.finding.code == "disk-full"
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_what_a_killed_run_left_is_cleared(tmp_path):
    script = """
import os, pathlib, sys, types
from moorage.tables.files import write_table
rows = (os.kill(os.getpid(), 9) for _ in "a")
write_table(pathlib.Path(sys.argv[1]), types.SimpleNamespace(columns=("a",)), [], rows)
"""
    path = tmp_path / "out.csv"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert not path.exists()
    copy(column("a"), path)
    assert list(tmp_path.iterdir()) == [path]
