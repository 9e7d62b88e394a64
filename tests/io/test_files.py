import time

import pytest

from oddgrid import UserError
from oddgrid.io import files, terminal
from oddgrid.io.records import read_records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ['{"a": "é\u2028"}\r\n\r\n{"a": 2}', '\n [{"a": "é\u2028"},\r\n{"a": 2}]\n'])
def test_records_read_alike_however_they_were_saved(tmp_path, encoding, text):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert [row for _, row in read_records(tmp_path / "f")] == [{"a": "é\u2028"}, {"a": 2}]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    files.write_atomically(tmp_path / "f", "old")
    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        files.write_atomically(tmp_path / "f", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with files.exclusive(tmp_path), pytest.raises(UserError, match="in use"), files.exclusive(tmp_path):
        pass


def test_a_newer_format_is_refused():
    with pytest.raises(UserError, match="format version 2"):
        files.check_version({"format_version": 2}, 1, "f")


def test_a_log_hears_of_a_long_step_and_then_no_more(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_LONGEST_SILENCE", 0.05)
    with terminal.progress("GRPO", 9, 4):
        printed, deadline = "", time.monotonic() + 30
        while "GRPO 4/9  at work on the next" not in printed:
            assert time.monotonic() < deadline
            printed += capsys.readouterr().err
            time.sleep(0.1)
    time.sleep(0.1)
    capsys.readouterr()
    time.sleep(0.2)
    assert not capsys.readouterr().err


def test_text_stays_text_in_a_terminal(capsys):
    terminal.show(terminal.Table("[red]t", ["\x1b[2J"], [["[/bold] :smile:"]]))
    printed = capsys.readouterr().out
    assert "[red]t" in printed and "\\x1b[2J" in printed and "[/bold] :smile:" in printed and "\x1b" not in printed
