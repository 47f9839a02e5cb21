"""Output that is redirected to a file on Windows is not UTF-8."""

import io
import sys

import pytest

from lm_eval_icl_select.cli import main


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_every_command_escapes_what_it_cannot_print(tmp_path, monkeypatch, encoding):
    rows = [
        f"바다 {'파도 ' * index}{index * 7919},{'맑음흐림'[index % 2]}\n" for index in range(40)
    ]
    (tmp_path / "sea.csv").write_text("text,sky\n" + "".join(rows), encoding="utf-8")
    task = "--model dummy --include_path 과제 --tasks sea+influence --dir 결과 --num_fewshot 2"
    sizes = "--pool 6 --dev 4 --subsets 6"
    for command in (
        "init sea.csv --input text --label sky --output_path 과제",
        f"score {task} {sizes}",
        f"compare {task} {sizes} --seeds 2 --no_report",
        f"export {task} --format jsonl --output_path 예.jsonl",
        "report --dir 결과 --output_path 보고.html",
    ):
        output = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(sys, "stdout", output)
        assert main(command.split()) == 0, command
        assert b"\\u" in output.buffer.getvalue(), command
        assert output.errors == "strict"
