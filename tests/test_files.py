import errno

import numpy as np
import pytest

from dre_jax import terminal
from dre_jax.errors import byte_size
from dre_jax.files import atomic_write, to_json


def test_json_is_strict():
    values = {"a": np.float32([np.inf, np.nan, 0.5]), "b": (np.int64(1), float("inf"))}
    assert to_json(values) == '{"a": ["inf", null, 0.5], "b": [1, "inf"]}'


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")

    def write_half():
        with atomic_write(path) as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "disk full")

    (tmp_path / ".file.0123abcd.partial").touch()
    with pytest.raises(OSError, match=r"disk full: .*file"):
        write_half()
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_users_text_is_neither_markup_nor_escapes(capsys):
    terminal.say("[bold]:cat:\x1b[2J")
    terminal.show_table(["[red]"], [["[/x]\x07"]])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("[bold]:cat:\\x1b[2J", "[red]", "[/x]\\x07"))


def test_a_log_gets_plain_lines_with_the_time_left(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    with terminal.progress("Training", 100) as advance:
        for now[0], done in ((50, 1), (55, 2), (170, 25)):
            advance(done)
    assert capsys.readouterr().out == "Training: 25%, 6.2 min left\n"


def test_sizes_can_be_read():
    sizes = [byte_size(count) for count in (0, 999, 12_300, 4e7, 2.5e12)]
    assert sizes == ["0 bytes", "999 bytes", "12.3 kB", "40.0 MB", "2.5 TB"]
