import io
import tarfile
import zipfile

import pytest
from sample_data import pack, write, write_classes

from metatrail.datasets.files import archives
from metatrail.datasets.files.archives import list_files, read_bytes
from metatrail.datasets.specs import DataError


def test_an_archive_writes_nothing_under_its_own_names_and_follows_no_link(tmp_path, cache):
    private = write(tmp_path / "private.png", "private")
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        for name in ("../../up.png", f"{tmp_path}/absolute.png"):
            member = tarfile.TarInfo(name)
            member.size = 2
            tar.addfile(member, io.BytesIO(b"ok"))
        link = tarfile.TarInfo("a/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(private)
        tar.addfile(link)
    found, _ = list_files(tmp_path / "set.tar", cache)
    contents = {name[-1]: read_bytes(picture) for name, picture in found.items()}
    assert contents == {"up.png": b"ok", "absolute.png": b"ok", "link.png": b""}
    assert list(tmp_path.rglob("*.png")) == [private]


@pytest.mark.parametrize("format", ["zip", "gztar"])
@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_FILE_BYTES", "MAX_ARCHIVE_BYTES"])
def test_an_archive_past_a_limit_is_refused(format, limit, root, cache, monkeypatch):
    archive = pack(write_classes(root, {"a": 9}), root, format)
    monkeypatch.setattr(archives, limit, 5)
    with pytest.raises(DataError, match="limit"):
        list_files(archive, cache)
    assert not list(cache.rglob("*.part"))


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
def test_a_cut_off_archive_is_refused_and_not_cached(format, root, cache):
    archive = pack(write_classes(root, {"a": 40}), root, format)
    content = archive.read_bytes()
    archive.write_bytes(content[: len(content) // 2 + 100])
    with pytest.raises(DataError, match=f"Cannot read {archive}"):
        list_files(archive, cache)
    assert not list(cache.rglob("*.zip"))


def test_zip_names_from_macos_and_windows_read_as_typed(tmp_path, cache):
    path = tmp_path / "set.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("cafXX/a.png", "mac")
        archive.writestr("dog\\b.png", "windows")
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))  # UTF-8 with no flag
    found = {name: read_bytes(picture) for name, picture in list_files(path, cache)[0].items()}
    assert found == {("café", "a.png"): b"mac", ("dog", "b.png"): b"windows"}


def test_linked_folders_are_followed_but_not_in_a_circle(root, tmp_path, cache):
    write_classes(tmp_path, {"images/a": 1, "elsewhere": 1})
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a/loop").symlink_to(root)
    assert list(list_files(root, cache)[0]) == [("a", "0.png"), ("b", "0.png")]
