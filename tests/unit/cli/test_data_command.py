"""`fedrbn data`, against a web server on loopback."""

import hashlib
import io
import pickle
import stat
import tarfile
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image
from processes import command, run, succeed
from support import load_dataset

from fedrbn_ray.config.catalogue import ARCHIVES, DOMAINS, HASHES
from fedrbn_ray.datasets.fetch.download import download
from fedrbn_ray.datasets.fetch.install import fetch
from fedrbn_ray.datasets.fetch.unpack import unpack
from fedrbn_ray.utils.errors import DownloadError, InputError

CONTENT = np.random.default_rng(0).bytes(500_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.requests.append((self.path, asked))
        if server.answers and (answer := server.answers.pop(0)):
            self.send_response(answer[0])
            for header in answer[1].items():
                self.send_header(*header)
            return self.end_headers()
        if (content := server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        start = int(asked[6:-1]) if asked and server.ranges else 0
        self.send_response(416 if start >= len(content) else 206 if start else 200)
        if start:
            span = "*" if start >= len(content) else f"{start}-{len(content) - 1}"
            self.send_header("Content-Range", f"bytes {span}/{len(content)}")
        if self.path.endswith(".gz"):
            self.send_header("Content-Encoding", "gzip")
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.send_header("Content-Length", str(len(content[start:])))
        self.end_headers()
        self.wfile.write(content[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cuts, server.ranges = {}, [], [], True
        server.answers, server.waits = [], []
        monkeypatch.setattr("fedrbn_ray.datasets.fetch.download.time.sleep", server.waits.append)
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


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_a_busy_host_is_waited_for_as_it_asks(server, tmp_path, capsys):
    server.files["a.zip"], server.cuts = CONTENT, [2**17]
    server.answers = [(429, {"Retry-After": "7"}), (503, {}), None, (502, {"Retry-After": "soon"})]
    download(f"{server.url}/a.zip", tmp_path / "a.zip")
    assert (tmp_path / "a.zip").read_bytes() == CONTENT
    assert server.waits == [7, 4, 0, 2] and server.requests[-1][1] == "bytes=131072-"
    output = capsys.readouterr().out
    assert "answered 429; waiting 7 s" in output and "No hash is known" in output


@pytest.mark.parametrize(
    ("answer", "cause", "waits"),
    [
        ((500, {}), "HTTP status 500", [2, 4, 8, 16, 32]),
        ((429, {"Retry-After": "3600"}), "HTTP status 429, with Retry-After: 3600", []),
        ((403, {}), "HTTP status 403", []),
    ],
)
def test_waiting_has_an_end(server, tmp_path, answer, cause, waits):
    server.answers = [answer] * 9
    with pytest.raises(DownloadError, match=rf"a.zip \({cause}\); the same command goes on"):
        download(f"{server.url}/a.zip", tmp_path / "a.zip")
    assert server.waits == waits and len(server.requests) == len(waits) + 1


@pytest.mark.parametrize("source", ["pinned", "sent"])
def test_a_resumed_download_is_checked_whole_and_a_bad_one_is_dropped(
    server, tmp_path, monkeypatch, source
):
    def get():
        # What the host sends never beats a pinned hash.
        sent = sha256(CONTENT if source == "sent" else b"other")
        server.answers = [(302, {"Location": "/cdn", "X-Linked-ETag": f'"{sent}"'}), None] * 4
        download(f"{server.url}/a.zip", tmp_path / "a.zip")

    if source == "pinned":
        monkeypatch.setitem(HASHES, "a.zip", f"sha256:{sha256(CONTENT)}")
    server.files["cdn"], server.cuts = CONTENT, [2**17, 0, 0, 0]
    with pytest.raises(DownloadError, match="goes on where"):
        get()
    (tmp_path / "a.zip.part").write_bytes(b"?" + CONTENT[1 : 2**17])
    with pytest.raises(DownloadError, match=f"a.zip is damaged.*not {sha256(CONTENT)}.*anew"):
        get()
    assert not (tmp_path / "a.zip").exists()
    get()
    assert (tmp_path / "a.zip").read_bytes() == CONTENT


def test_every_hash_is_of_an_archive_and_has_its_algorithms_length():
    archives = {url.rpartition("/")[2] for urls in ARCHIVES.values() for url in urls}
    assert archives ^ HASHES.keys() == {name for name in archives if name.endswith("_dataset.zip")}
    for algorithm, digest in (each.split(":") for each in HASHES.values()):
        assert len(bytes.fromhex(digest)) == hashlib.new(algorithm).digest_size


def test_an_archive_on_disk_with_another_hash_gets_a_warning(server, tmp_path, capsys):
    (own := tmp_path / "mine.tar.gz").write_bytes(content := tarred())
    fetch("cifar10", tmp_path / "out", [own], server.url)
    assert "is not the published file" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / "out/cifar-10-batches-py").is_dir() and own.read_bytes() == content


def test_a_download_without_a_hash_that_is_no_zip_is_dropped(server, tmp_path):
    server.files["office_caltech_10_dataset.zip"] = b"<html>"
    with pytest.raises(DownloadError, match="not a readable zip"):
        fetch("office-caltech-10", tmp_path, [], server.url)
    assert not list(tmp_path.rglob("*.zip"))


def tarred(*more):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo("cifar-10-batches-py/test_batch")).size = len(CONTENT)
        archive.addfile(entry, io.BytesIO(CONTENT))
        for name, kind in more:
            (entry := tarfile.TarInfo(name)).type = kind
            archive.addfile(entry)
    return content.getvalue()


def test_cifar10_is_checked_by_its_md5_and_unpacked(server, tmp_path, monkeypatch):
    name = "cifar-10-python.tar.gz"
    server.files[name] = tarred(("cifar-10-batches-py", tarfile.DIRTYPE))
    (tmp_path / ".downloads").mkdir()
    (tmp_path / ".downloads" / name).write_bytes(tarred())  # Left by a try with --skip-hashes.
    monkeypatch.setitem(HASHES, name, f"md5:{hashlib.md5(server.files[name]).hexdigest()}")
    with pytest.raises(DownloadError, match="its md5 is"):
        fetch("cifar10", tmp_path, [], server.url)
    assert not (tmp_path / "cifar-10-batches-py").exists()
    fetch("cifar10", tmp_path, [], server.url)
    assert (tmp_path / "cifar-10-batches-py/test_batch").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (tarred(("x", kind)), "could leave")
            for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE)
        ),
        (tarred(("../evil", tarfile.REGTYPE)), "could leave"),
        (tarred().replace(CONTENT[99_000:99_009], b"123456789"), "CRC check failed"),
        (tarred()[:-9], "not a readable .tar.gz"),
        (b"", "not a readable .tar.gz"),
    ],
    ids=["link", "hard link", "pipe", "outside", "damaged", "cut", "empty"],
)
def test_a_bad_tar_is_refused_whole(tmp_path, content, message):
    (archive := tmp_path / "a.tar.gz").write_bytes(content)
    with pytest.raises(InputError, match=message):
        unpack(archive, tmp_path, tar=True)
    assert list(tmp_path.iterdir()) == [archive]


def test_fetched_digits_are_where_the_preset_looks_and_are_fetched_once(server, digits, tmp_path):
    server.files["digit_dataset.zip"] = zipped_folder(digits)
    for _ in range(2):
        flags = "--mirror", server.url, "--skip-hashes"
        done = succeed(command("data", "fetch", "digits", *flags), tmp_path)
    assert len(server.requests) == 1 and "Ready: --data data/digits" in done.stdout
    assert (
        load_dataset(tmp_path / "data/digits").fingerprint() == load_dataset(digits).fingerprint()
    )
    assert not list(tmp_path.rglob("*.zip"))

    (lost := tmp_path / "data/digits/wrap/USPS/test.pkl").unlink()
    fetch("digits", tmp_path / "data/digits", [], server.url, verify=False)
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
    fetch("domainnet", tmp_path / "out", [own], server.url, verify=False)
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
