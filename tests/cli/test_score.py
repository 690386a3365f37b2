"""`tensorgate score`. Most tests call the command in this process, which is faster."""

import gc
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tensorgate.cli.score import run
from tensorgate.cli.score.command import command
from tests.support import eventually, write_model
from tests.test_docs import blocks

PICKY = """
class Picky(Model):
    inputs = [TensorSpec("x", "INT64", [-1, 2])]
    outputs = [TensorSpec("y", "INT64", [-1, 2])]

    def predict(self, inputs):
        if (inputs["x"] == 13).any():
            raise InvalidInput("13 is unlucky")
        if (inputs["x"] == -1).any():
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.01)
        return {"y": -inputs["x"]}
"""
PROGRAM = [sys.executable, "-m", "tensorgate", "score"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_BLOCK_SIZE", 4096)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    write_model(tmp_path, "picky", PICKY)
    Path("price").mkdir()
    Path("price/model.py").write_text(blocks("docs/tables.md", "python")[0])


def score(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def test_the_pages_commands():
    script = blocks("docs/tables.md", "sh")[0]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", script], env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == re.findall(r"^# (.*)", script, re.MULTILINE)
    assert result.stderr == "Scored 2 rows into scored.csv\n"


def test_kept_columns_pass_through_and_others_get_a_note():
    Path("in.csv").write_text("id;Item;net;note\n001;a;2,5;x\n=A1;007;-1,5;y\n")
    result = score("price", "in.csv", "out.csv", "--keep=id", "--keep=net")
    assert "ignored 'note'" in result.output
    assert Path("out.csv").read_text() == 'id,net,gross\n001,"2,5",3.75\n\'=A1,"-1,5",-1.5\n'
    assert "unknown column 'ids'" in score("price", "in.csv", "out.csv", "--keep=ids").output
    Path("in.csv").write_text("id,id,item,net\n1,2,a,3\n")
    assert "'id' twice" in score("price", "in.csv", "out.csv", "--keep=id").output


def test_an_unknown_output_is_not_blamed_on_a_row():
    Path("in.csv").write_text("item,net\na,1\n")
    result = score("price", "in.csv", "out.csv", "--model-output=gros")
    assert result.output.startswith("Error: unknown output 'gros'")
    assert (result.exit_code, Path("out.csv").exists()) == (1, False)


def test_json_lines_in_many_blocks():
    rows = [{"id": [10**30 + x], "a": 2**62 + x, "b": 0} for x in range(1000)]
    Path("in.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    assert "name the others with --keep" in score("picky", "in.jsonl", "out.jsonl").output
    assert score("picky", "in.jsonl", "out.jsonl", "--keep=id").exit_code == 0
    found = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert found == [{"id": row["id"], "y": [-row["a"], 0]} for row in rows]


@pytest.mark.parametrize(("row", "cause"), [("13,1", "unlucky"), ("x,1", "'x'"), ("1", "1 cell")])
def test_a_bad_row_is_named_and_the_older_output_stays(row, cause):
    Path("in.csv").write_text("a,b\n" + "100,200\n" * 5000 + row + "\n1,2\n")
    Path("out.csv").write_text("older")
    result = score("picky", "in.csv", "out.csv")
    assert result.exit_code == 1
    assert re.search(f"line 5002.*{cause}", result.output)
    assert (Path("out.csv").read_text(), list(Path().glob(".*"))) == ("older", [])


def test_the_input_is_never_the_output():
    Path("in.csv").write_text("1,2\n")
    assert "is the input" in score("picky", "in.csv", "./in.csv").output


def test_a_run_on_a_terminal_shows_a_bar_and_can_be_stopped():
    Path("in.csv").write_text("a,b\n-1,2\n")
    Path("out.csv").write_text("older")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*PROGRAM, "picky", "in.csv", "out.csv"], stderr=theirs) as process:
        eventually(Path("waiting").exists)
        assert b"0%" in os.read(ours, 1000)
        process.terminate()
        Path("waiting").unlink()
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 1
    assert (Path("out.csv").read_text(), list(Path().glob(".*"))) == ("older", [])


@pytest.mark.heavy
def test_a_pipeline_scores_each_format_as_its_library_does():
    import pandas as pd

    names = {}
    exec(blocks("docs/tabular.md", "python")[0], names)
    people = pd.DataFrame({"age": [25, None, 64] * 400, "city": ["Köln", "Bonn", "Bonn"] * 400})
    expected = names["model"].predict(people).tolist()
    people["id"] = pd.array([None] * 600 + [2**62 + x for x in range(600)], "Int64")
    people.to_csv("in.csv")
    people.to_parquet("in.parquet")
    people.to_json("in.jsonl", orient="records", lines=True)
    for source, output in [
        ("in.csv", "a.parquet"),
        ("in.jsonl", "b.csv"),
        ("in.parquet", "c.csv"),
        ("in.parquet", "d.parquet"),
    ]:
        assert score("churn.joblib", source, output, "--keep=id").exit_code == 0
        read = pd.read_csv if output.endswith("csv") else pd.read_parquet
        found = read(output, dtype_backend="numpy_nullable")
        assert found["predict"].tolist() == expected
        assert int(found["id"].iloc[-1]) == 2**62 + 599
    assert found["id"].equals(people["id"])

    chosen = ["--model-output=predict_proba", "--model-output=predict"]
    assert score("churn.joblib", "in.csv", "e.csv", *chosen).exit_code == 0
    found = pd.read_csv("e.csv")
    assert list(found) == [*(f"predict_proba_{x}" for x in names["model"].classes_), "predict"]
    probabilities = names["model"].predict_proba(people[["age", "city"]])
    assert found.iloc[:, :-1].to_numpy() == pytest.approx(probabilities)
