import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sample_data import pack, write_classes

from metatrail.datasets.files import downloads
from metatrail.datasets.files.downloads import Remote, fetch
from metatrail.datasets.specs import DataError, DataSpec
from metatrail.datasets.types import Request


@pytest.fixture
def server(monkeypatch):
    """A loopback address, and the (status, body) pairs that it will answer with in turn."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/", answers
        http.shutdown()


@pytest.fixture
def archive(tmp_path):
    return pack(write_classes(tmp_path / "set", {"a": 3}), tmp_path / "set", "zip").read_bytes()


def download(archive, mirrors, root, cache):
    remote = Remote("set.zip", f"sha256:{hashlib.sha256(archive).hexdigest()}", mirrors)
    return fetch(Request(DataSpec(source="x"), "online", root, None, cache), "set", remote)


def test_a_web_page_or_half_a_zip_is_never_kept_and_a_retry_works(server, archive, root, cache):
    url, answers = server
    answers += [(200, b"<html>Quota</html>"), (200, archive[:200]), (403, b""), (200, archive)]
    for cause in ("wrong checksum", "wrong checksum", "403"):
        with pytest.raises(DataError, match=f"(?s){cause}.*put the file at {root}/set/set.zip"):
            download(archive, (url,), root, cache)
        assert not [path for path in root.rglob("*") if path.is_file()]
    for _ in range(2):  # the server has one answer left
        assert download(archive, (url,), root, cache) == root / "set/set.zip"
    assert (root / "set/set.zip").read_bytes() == archive


def test_the_next_mirror_is_tried(server, archive, cache):
    url, answers = server
    answers += [(404, b""), (200, archive)]
    assert download(archive, (url, url + "b/"), None, cache) == cache / "downloads/set/set.zip"


def test_a_read_only_root_sends_downloads_to_the_cache(server, archive, root, cache, monkeypatch):
    url, answers = server
    answers.append((200, archive))
    root.mkdir()
    # File modes do not bind the superuser, who often runs tests.
    monkeypatch.setattr(downloads, "is_writable", lambda path: root not in path.parents)
    assert download(archive, (url,), root, cache).is_relative_to(cache)
    assert not list(root.iterdir())
