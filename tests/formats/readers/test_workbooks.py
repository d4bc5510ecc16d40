"""Excel's files, and those of Stata, SPSS and SAS."""

import shutil
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from reweigh import read_log

DAYS = [datetime(2025, 3, 2, 10, 30), datetime(2025, 3, 1)]


def workbook(path, last_reward):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        book.add_worksheet("Notes").write(0, 0, "Exported today")
        sheet = book.add_worksheet("Test")
        sheet.write(1, 1, "Spring test,\nas exported")
        sheet.write_row(3, 1, ["Action", "Reward", "Time", "Zip", "Member"])
        sheet.write_row(4, 1, ["new", 1.234, DAYS[0], "007", True])
        sheet.write_row(6, 1, ["old", last_reward, DAYS[1], "010", False])
        book.add_worksheet("Spare")
    return path


def test_a_sheet_reads_as_its_csv(tmp_path):
    log = read_log(workbook(tmp_path / "log.xlsx", 2), propensity="1/2")
    assert log.rewards.tolist() == [2, 1.234] and log.extras["Time"].tolist() == DAYS[::-1]
    assert log.categories == {"Zip": ("007", "010")} and log.contexts["Member"].tolist() == [0, 1]
    assert "and not 'Notes'" in " ".join(log.warnings)
    with pytest.raises(ValueError, match="bad.xlsx, row 7, column 'Reward'"):
        read_log(workbook(tmp_path / "bad.xlsx", "lots"), propensity="1/2")


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels(tmp_path, suffix):
    pyreadstat, path = pytest.importorskip("pyreadstat"), tmp_path / f"log.{suffix}"
    columns = {"action": [1, 2], "reward": [1, 2], "health": [5, 3], "town": [1, np.nan]}
    labels = {
        "action": {1: "Treated", 2: "Control"},
        "reward": {1: "Yes", 2: "No"},
        "health": {3: "Fair", 5: "Good"},
        "town": {1: "Köln"},
        "age": {99: "Refused"},
    }
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    frame = pd.DataFrame(columns | {"age": [40, 99], "time": DAYS[::-1]})
    write(frame, str(path), variable_value_labels=labels)
    log = read_log(path, propensity="1/2", metrics="health")
    assert log.action_labels == ("Control", "Treated") and log.actions.tolist() == [1, 0]
    assert log.rewards.tolist() == [1, 0] and log.extras["health"].tolist() == [5, 3]
    assert log.categories == {"town": ("Köln",)} and log.extras["time"].tolist() == DAYS[::-1]
    assert "99 for 'Refused'" in " ".join(log.warnings)


def test_sas_a_broken_file_and_a_missing_extra(tmp_path, written, monkeypatch):
    pyreadstat = pytest.importorskip("pyreadstat")
    frame = pd.DataFrame({"action": ["a", "b"], "reward": [0.5, 1]})
    pyreadstat.write_xport(frame, str(tmp_path / "log.xpt"))
    assert read_log(tmp_path / "log.xpt", propensity="1/2").rewards.tolist() == [0.5, 1]
    with pytest.raises(ValueError, match="log.sas7bdat cannot be read"):
        read_log(written("action,reward\n", "log.sas7bdat"))
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(ValueError, match=r"\.\[stats\]"):
        read_log(tmp_path / "log.xpt")


def test_sas_takes_its_value_labels_from_the_catalogue_beside_it(tmp_path):
    """Made with ReadStat, since pyreadstat cannot write these two kinds of file."""
    pytest.importorskip("pyreadstat")
    shutil.unpack_archive(Path(__file__).with_name("sas_trial.zip"), tmp_path)
    table = read_log(tmp_path / "trial.sas7bdat", propensity="1/2").to_dict()
    assert table["action"].tolist() == ["old", "new", "old", "new"]
    assert table["reward"].tolist() == [0, 1.5, 3, 4.5]
    (tmp_path / "formats.sas7bcat").unlink()
    assert read_log(tmp_path / "trial.sas7bdat", propensity="1/2").action_labels == (1, 2)
