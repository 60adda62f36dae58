"""Workbooks, Parquet, and one table for each time."""

import sys

import openpyxl
import pandas as pd
import pytest
from helpers import run_command
from test_files import TABLE, assert_is_the_table

import driftbridge as db
from driftbridge.data.output import write
from driftbridge.data.snapshots import gather

DAYS = {day: rows[["a", "b"]] for day, rows in TABLE.groupby("day")}


def test_a_sheet_with_a_title_gaps_and_dates(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        TABLE.assign(cell=[f"c{k}" for k in range(24)]).to_excel(book, startrow=3, startcol=1)
        book.sheets["Sheet1"]["A1"] = "Cells, sorted"
        book.book.create_sheet("Empty")
        book.book.create_sheet("Read me", 0)["A1"] = "Sorted in May 2024"
    assert_is_the_table(gather(path, None, "day", None))
    TABLE.assign(day=pd.Timestamp("2024-02-27") + pd.to_timedelta(TABLE.day, "D")).to_excel(path)
    assert gather(path, None, "day", None).times == [0, 1, 8]


def test_sheets_are_times_or_must_be_chosen(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        for day, rows in DAYS.items():
            rows.to_excel(book, sheet_name=f"Day {day}", index=False)
    assert_is_the_table(gather(path, None, None, None))
    with pd.ExcelWriter(path) as book:
        TABLE.to_excel(book, sheet_name="Sheet1")
        TABLE[:3].to_excel(book, sheet_name="Sheet2")
    assert_is_the_table(gather(f"{path}:Sheet1", None, "day", None))
    for time in ("day", None):
        with pytest.raises(db.InputError, match="has the sheets 'Sheet1', 'Sheet2'"):
            gather(path, None, time, None)


def test_parquet_and_its_index(tmp_path):
    TABLE.set_axis(pd.Index(range(48, 0, -2), name="well")).to_parquet(tmp_path / "in.parquet")
    assert_is_the_table(gather(tmp_path / "in.parquet", None, "day", None))
    db.fit(TABLE, time="day", method="gaussian").save(tmp_path / "run")
    run_command(
        "transport", tmp_path / "run", tmp_path / "in.parquet", "-o", tmp_path / "out.parquet"
    )
    assert pd.read_parquet(tmp_path / "out.parquet").well.tolist() == list(range(48, 0, -2))


@pytest.mark.parametrize(
    "pattern", ["day{}.csv", "GSM{0}7_D{0}_rep1.csv", "{}h.csv", "run2_{}.csv"]
)
def test_a_file_for_each_time(pattern, tmp_path):
    for day, rows in DAYS.items():
        european = {"sep": ";", "decimal": ","} if day == 3 else {}
        rows = rows[["b", "a"]].rename(columns=str.upper) if day == 3 else rows
        rows.to_csv(tmp_path / pattern.format(day), index=day == 10, **european)
    paths = [tmp_path / pattern.format(day) for day in DAYS]
    for data, time in ((tmp_path, None), (paths, None), (paths, ["Day 2", "Day 3", "Day 10"])):
        assert_is_the_table(gather(data, None, time, None))


@pytest.mark.parametrize(
    ("names", "times"),
    [
        (["30 min", "2_h", "24h"], [30, 120, 1440]),
        (["day-1", "day0", "day3"], [-1, 0, 3]),
        (["cells_20240128", "cells_20240204", "cells_20240301"], [0, 7, 33]),
        (["a_2024-01-15", "b_2024-02-15", "c_2024-02-16"], [0, 31, 32]),
        (["0p5h", "1h", "12h"], [0.5, 1, 12]),
        (["day0_5", "day1", "day2"], None),
        (["a1_b2", "a2_b5", "a3_b9"], None),
    ],
)
def test_times_in_names(names, times, tmp_path):
    for name, rows in zip(names, DAYS.values(), strict=True):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    with pytest.raises(db.InputError, match="have no order"):
        gather(tmp_path, None, [0, 1, 2], None)
    if times is None:
        with pytest.raises(db.InputError, match="do not show one time each"):
            gather(tmp_path, None, None, None)
    else:
        assert gather(tmp_path, None, None, None).times == times


def test_tables_in_memory():
    own = gather(dict(list(TABLE.groupby("day"))), None, None, None)
    assert_is_the_table(own)
    assert own.schema.time == "day"
    assert_is_the_table(gather(DAYS, None, None, None))
    assert_is_the_table(gather([rows.values for rows in DAYS.values()], None, list(DAYS), None))
    assert_is_the_table(gather([TABLE[:10], TABLE[10:]], None, "day", None))


def test_the_command_takes_files_and_times(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in ("early", "mid", "late")]
    for path, rows in zip(paths, DAYS.values(), strict=True):
        rows.to_csv(path, index=False)
    options = "--method", "gaussian", "-o", tmp_path / "run"
    with pytest.raises(SystemExit, match="do not show one time each"):
        run_command("fit", *paths, *options)
    run_command("fit", *paths, "--time", "2,3,10", *options)
    assert db.load(tmp_path / "run").times == (2, 3, 10)


def test_a_fault_names_its_own_file(tmp_path):
    paths = [tmp_path / f"day{day}.csv" for day in DAYS]
    for path, rows in zip(paths, DAYS.values(), strict=True):
        rows.to_csv(path, index=False)
    paths[1].write_text("a,b\n1.5,2.5\n2.5,\n0.5,1\n")
    with pytest.raises(db.InputError, match=r"day3.csv, row 3, column 'b' is empty"):
        db.fit(paths)
    paths[1].write_text("a,c\n1.5,2.5\n2.5,1\n")
    with pytest.raises(db.InputError, match="has no column 'c'"):
        db.fit(paths)
    with pytest.raises(db.InputError, match="3 tables but 2 times"):
        db.fit(paths, time=[0, 1])


@pytest.mark.parametrize("name", ["cut.xlsx", "cut.parquet"])
def test_a_damaged_file_is_named(name, tmp_path):
    write(TABLE, tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
    with pytest.raises(db.InputError, match=f"{name} cannot be read"):
        db.fit(tmp_path / name)


def test_text_in_a_workbook_stays_text(tmp_path):
    write(pd.DataFrame({"=name": ["=1+1", "b"], "x": [1.5, None]}), tmp_path / "out.xlsx")
    cells = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"])
    assert [(cell.value, cell.data_type) for cell in cells[:2]] == [("=name", "s"), ("=1+1", "s")]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write(TABLE, tmp_path / "book.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(db.InputError, match=r"\.\[tables\]"):
        db.fit(tmp_path / "book.xlsx")
