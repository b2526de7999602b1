import contextlib
import hashlib
import io
import tarfile
import zipfile

import pytest

from dre_jax import UserError
from dre_jax.data import cache as storage
from dre_jax.data.named.download import Remote, extract, fetch, unpacked


def tar(files, links=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


ARCHIVE = tar({"set/a": hashlib.shake_128().digest(5000)})
CHECKSUM = "sha256:" + hashlib.sha256(ARCHIVE).hexdigest()


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_downloads_and_unpacks_once(server, tmp_path):
    server.files["set.tgz"] = ARCHIVE
    for _ in range(2):
        folder = unpacked(tmp_path, {"set": Remote(server.url + "set.tgz", CHECKSUM)})
    assert folder == tmp_path / "set"
    assert files_in(tmp_path) == ["set.tgz", "set/a"]
    assert server.requests == ["dre-jax"]


@pytest.mark.parametrize("check", [{"checksum": CHECKSUM}, {"size": len(ARCHIVE)}])
@pytest.mark.parametrize(
    ("served", "cause"),
    [
        (b"<html>" + b" " * 2048, "failed its checksum"),
        ((ARCHIVE[:100], len(ARCHIVE)), "download failed"),
        (None, "the server answered 404"),
    ],
)
def test_a_bad_download_is_not_cached(server, tmp_path, check, served, cause):
    server.files["set.tgz"], remote = served, Remote(server.url + "set.tgz", **check)
    with pytest.raises(UserError, match=cause) as error:
        fetch(tmp_path, remote)
    assert f"put it at {tmp_path / 'set.tgz'}" in str(error.value)
    assert files_in(tmp_path) == []
    server.files["set.tgz"] = ARCHIVE
    assert fetch(tmp_path, remote).read_bytes() == ARCHIVE


def test_a_read_only_folder_is_read_and_never_written(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/set.tgz").write_bytes(ARCHIVE)
    (tmp_path / "data").chmod(0o555)
    monkeypatch.setattr(storage, "cache_dir", lambda: tmp_path / "cache")
    for _ in range(2):
        assert (
            unpacked(tmp_path / "data", {"set": Remote("none/set.tgz")}) == tmp_path / "cache/set"
        )
    assert files_in(tmp_path) == ["cache/set/a", "data/set.tgz"]


@pytest.mark.parametrize(("name", "pack"), [("set.tgz", tar), ("set.zip", zipped)])
@pytest.mark.parametrize("member", ["../../out", "set/../../../out", "{}/out", "..\\..\\out"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name, pack, member):
    (tmp_path / name).write_bytes(pack({"set/a": b"1", member.format(tmp_path): b"2"}))
    with contextlib.suppress(UserError):
        extract(tmp_path / name, "set", tmp_path / "data")
    assert not [*tmp_path.parent.glob("out"), *tmp_path.glob("out"), *tmp_path.glob("data/out")]


def test_links_in_an_archive_are_not_followed(tmp_path):
    (tmp_path / "set.tgz").write_bytes(tar({"set/link/a": b"1"}, [("set/link", str(tmp_path))]))
    extract(tmp_path / "set.tgz", "set", tmp_path / "data")
    assert files_in(tmp_path) == ["data/set/link/a", "set.tgz"]


@pytest.mark.parametrize("content", [ARCHIVE[:3000], ARCHIVE[:-4], b"", b"<html>"])
def test_a_truncated_archive_leaves_nothing(tmp_path, content):
    (tmp_path / "set.tgz").write_bytes(content)
    with pytest.raises(UserError, match=r"set\.tgz is truncated"):
        extract(tmp_path / "set.tgz", "set", tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "set.tgz"]
