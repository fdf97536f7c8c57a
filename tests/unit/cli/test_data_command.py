"""`fedrbn data`, against a web server on loopback."""

import io
import pickle
import stat
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image
from processes import command, run, succeed
from support import load_dataset

from fedrbn_ray.config.catalogue import DOMAINS
from fedrbn_ray.datasets.fetch.download import download
from fedrbn_ray.datasets.fetch.install import fetch
from fedrbn_ray.datasets.fetch.unpack import unpack
from fedrbn_ray.utils.errors import DownloadError, InputError

CONTENT = np.random.default_rng(0).bytes(500_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.requests.append((self.path, asked))
        if (content := server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        start = int(asked[6:-1]) if asked and server.ranges else 0
        self.send_response(416 if start >= len(content) else 206 if start else 200)
        if start:
            span = "*" if start >= len(content) else f"{start}-{len(content) - 1}"
            self.send_header("Content-Range", f"bytes {span}/{len(content)}")
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.send_header("Content-Length", str(len(content[start:])))
        self.end_headers()
        self.wfile.write(content[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("fedrbn_ray.datasets.fetch.download.time.sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cuts, server.ranges = {}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def zipped(entries):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return content.getvalue()


def zipped_folder(root):
    return zipped({f"wrap/{p.relative_to(root)}": p.read_bytes() for p in root.rglob("*.pkl")})


def test_a_broken_connection_goes_on_where_it_stopped(server, tmp_path):
    server.files["a.zip"], server.cuts = CONTENT, [2**17, 2**16]
    download(f"{server.url}/a.zip", tmp_path / "a.zip")
    assert (tmp_path / "a.zip").read_bytes() == CONTENT
    assert [asked for _, asked in server.requests] == [None, "bytes=131072-", "bytes=196608-"]


@pytest.mark.parametrize(
    ("later", "ranges", "requests"),
    [(CONTENT, True, 1), (CONTENT, False, 1), (CONTENT[::-1], True, 2), (CONTENT[:99], True, 2)],
    ids=["resumed", "no ranges", "changed", "shrunk"],
)
def test_a_later_try_gives_the_file_as_it_now_is(server, tmp_path, later, ranges, requests):
    server.files["a.zip"], server.cuts = CONTENT, [2**17, 0, 0, 0]
    with pytest.raises(DownloadError, match="goes on where this stopped"):
        download(f"{server.url}/a.zip", tmp_path / "a.zip")
    assert not (tmp_path / "a.zip").exists()
    server.files["a.zip"], server.ranges, server.requests = later, ranges, []
    download(f"{server.url}/a.zip", tmp_path / "a.zip")
    assert (tmp_path / "a.zip").read_bytes() == later
    assert (server.requests[0][1], len(server.requests)) == ("bytes=131072-", requests)


def test_fetched_digits_are_where_the_preset_looks_and_are_fetched_once(server, digits, tmp_path):
    server.files["digit_dataset.zip"] = zipped_folder(digits)
    for _ in range(2):
        done = succeed(command("data", "fetch", "digits", "--mirror", server.url), tmp_path)
    assert len(server.requests) == 1 and "Ready: --data data/digits" in done.stdout
    assert (
        load_dataset(tmp_path / "data/digits").fingerprint() == load_dataset(digits).fingerprint()
    )
    assert not list(tmp_path.rglob("*.zip"))

    (lost := tmp_path / "data/digits/wrap/USPS/test.pkl").unlink()
    fetch("digits", tmp_path / "data/digits", [], server.url)
    assert lost.exists()


def test_domainnet_takes_only_the_listed_photos_and_uses_zips_on_disk(server, photos, tmp_path):
    photo, lists = (photos / "art/red/0.png").read_bytes(), {}
    for domain in DOMAINS["domainnet"]:
        names = [f"{domain}/{label}/{n}.png" for n in (0, 1) for label in ("bird", "tiger")]
        for part, some in {"train": names[:2], "test": names[2:]}.items():
            pair = [f"DomainNet/{name}" for name in some], ["bird", "tiger"]
            lists[f"DomainNet/{domain}_{part}.pkl"] = pickle.dumps(tuple(map(np.array, pair)))
        server.files[f"{domain}.zip"] = zipped(
            dict.fromkeys([*names, f"{domain}/axe/0.png"], photo)
        )
    server.files["domainnet_dataset.zip"] = zipped(lists)
    (own := tmp_path / "real.zip").write_bytes(server.files.pop("real.zip"))
    fetch("domainnet", tmp_path / "out", [own], server.url)
    assert (
        len(load_dataset(tmp_path / "out").labels) == len(list(tmp_path.glob("out/**/*.png"))) == 24
    )
    assert own.exists()


@pytest.mark.parametrize(
    ("content", "message"), [(None, "HTTP status 404"), (b"<html>", "not a readable zip")]
)
def test_a_failed_fetch_is_one_line_and_status_1(server, tmp_path, content, message):
    server.files["digit_dataset.zip"] = content
    done = run(command("data", "fetch", "digits", "--mirror", server.url), tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line and not list(tmp_path.rglob("*.zip"))


LINK = zipfile.ZipInfo("link")
LINK.external_attr = stat.S_IFLNK << 16


@pytest.mark.parametrize("name", ["../evil", "a/../../evil", "..\\evil", "C:evil", "{}/evil", LINK])
def test_an_entry_that_could_leave_its_folder_refuses_the_whole_archive(tmp_path, name):
    name = name if name is LINK else name.format(tmp_path)
    (archive := tmp_path / "a.zip").write_bytes(zipped({"fine": "1", name: "2"}))
    (out := tmp_path / "out").mkdir()
    with pytest.raises(InputError, match="could leave its folder"):
        unpack(archive, out)
    assert sorted(tmp_path.rglob("*")) == [archive, out]


def test_unpacking_overwrites_nothing_and_keeps_no_damaged_file(tmp_path):
    (archive := tmp_path / "a.zip").write_bytes(zipped({"file": "theirs"}))
    (mine := tmp_path / "file").write_text("my own")
    with pytest.raises(InputError, match="differs from its copy"):
        unpack(archive, tmp_path)
    assert mine.read_text() == "my own"
    mine.unlink()
    archive.write_bytes(archive.read_bytes().replace(b"theirs", b"damage"))
    with pytest.raises(InputError, match="Bad CRC"):
        unpack(archive, tmp_path)
    assert list(tmp_path.iterdir()) == [archive]


def test_an_archive_with_none_of_the_listed_photos_is_refused(tmp_path):
    (archive := tmp_path / "a.zip").write_bytes(zipped({"other/file": "1"}))
    with pytest.raises(InputError, match="holds none of the files"):
        unpack(archive, tmp_path, only={tmp_path / "file"})


def test_show_counts_by_domain_and_class_and_draws_a_sheet(photos, tmp_path):
    for number in range(5):
        (photos / f"photo/red/{number}.png").unlink()
    output = " ".join(succeed(command("data", "show", photos), tmp_path).stdout.split())
    assert "85 images in 2 domain(s)" in output and "red 12 3 8 2 all 36 9 32 8" in output
    sheet = np.asarray(Image.open(tmp_path / "contact-sheet.png").convert("RGB")).astype(int)
    columns = [np.nonzero(2 * sheet[..., c] - sheet.sum(2) > 60)[1].mean() for c in (2, 1, 0)]
    assert columns == sorted(columns)  # Blue, green and red, as the classes are.
