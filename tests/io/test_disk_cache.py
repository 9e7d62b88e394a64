import os

from oddgrid.io.disk_cache import DiskCache


def test_the_least_recently_used_go_and_a_damaged_entry_is_absent(tmp_path):
    cache = DiskCache(tmp_path, 4 * 1032)
    for age, name in enumerate("abcd"):
        cache.put(name, name.encode() * 1000)
        os.utime(tmp_path / name, (age, age))
    assert cache.get("a") == b"a" * 1000
    cache.put("e", b"e" * 1000)
    cache.put("huge", bytes(9999))
    assert sorted(path.name for path in tmp_path.iterdir()) == list("acde")

    (tmp_path / "c").write_bytes((tmp_path / "c").read_bytes()[:-1])
    later = DiskCache(tmp_path, 4 * 1032)
    assert later.get("c") is None and later.get("e") == b"e" * 1000


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file/folder", 999)
    for name in "ab":
        cache.put(name, b"x")
    assert cache.get("a") is None and capsys.readouterr().err.count("Nothing more is kept") == 1
