"""Shards behind real HTTP and S3 servers on loopback."""

import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest
import s3fs
from helpers import assert_same_state, load_results, train
from moto.server import ThreadedMotoServer

from data_shards import remote, shard_cache
from data_shards.reader import Split, verify_splits
from fg_dist.cli import main
from fg_dist.utils.errors import InputError


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header(*fault[1:])
            self.send_header("Content-Length", "0")
            return self.end_headers()
        byte_range = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if server.supports_ranges
            else None
        )
        if not byte_range and not fault:
            return super().do_GET()
        content = (server.directory / self.path[1:]).read_bytes()
        content = content[int(byte_range[1]) : int(byte_range[2]) + 1] if byte_range else content
        self.send_response(206 if byte_range else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:-9] if fault == "truncated" else content)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FG_DIST_SHARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "INITIAL_BACKOFF_SECONDS", 0.001)
    return tmp_path / "cache"


@pytest.fixture
def server(shards, tmp_path):
    directory = shutil.copytree(shards, tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        server.directory, server.url = directory, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.faults, server.supports_ranges = [], [], True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(shards, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.Session().client("s3", region_name="us-east-1")
    client.create_bucket(Bucket="images")
    for path in shards.glob("*/*"):
        client.upload_file(path, "images", f"my shards/{path.relative_to(shards)}")
    yield "s3://images/my shards"
    server.stop()


def read_image_bytes(location):
    split = Split(location)
    return [sample.members["jpg"] for sample in split.read(range(len(split)))]


def get_cache_size(cache_directory):
    return sum(path.stat().st_size for path in cache_directory.iterdir())


def test_remote_run_equals_local_run(server, bucket, tiny_flags, indicator_run, tmp_path):
    data = [f"--data.train={server.url}/train/", f"--data.val={bucket}/val", "--workers=2"]
    output_directory = train("indicator", tmp_path / "run", *tiny_flags["indicator"], *data)
    assert_same_state(output_directory, indicator_run)
    assert load_results(output_directory)["val"] == load_results(indicator_run)["val"]
    assert len(server.requests) == len(set(server.requests)) == 4  # The manifest, and each shard once.


def test_s3_reads_without_cache(bucket, shards, cache_directory, monkeypatch, capsys):
    monkeypatch.setenv("FG_DIST_SHARD_CACHE_GIB", "0")
    assert read_image_bytes(f"{bucket}/train") == read_image_bytes(shards / "train")
    assert get_cache_size(cache_directory) == 0
    main(["shards", "verify", f"{bucket}/val"])
    assert "intact, 11 images" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"trian/manifest\.json cannot be read: it does not exist"):
        Split(f"{bucket}/trian")


def test_transient_errors_are_retried(server, shards):
    server.faults += [503, "truncated", None, 429, "truncated", 500]
    assert read_image_bytes(f"{server.url}/train") == read_image_bytes(shards / "train")


def test_persistent_errors_raise_after_retries(server):
    for status, attempt_count in [(503, remote.MAX_ATTEMPTS), (403, 1), (404, 1)]:
        server.requests.clear()
        server.faults[:] = [status] * 99
        with pytest.raises(InputError, match=r"^\S+/val/manifest\.json cannot be read[^\n]+$"):
            Split(f"{server.url}/val")
        assert len(server.requests) == attempt_count


@pytest.mark.parametrize("cache_gib", ["1", "0"])
@pytest.mark.parametrize("corruption", ["short", "altered", "missing"])
def test_corrupt_remote_shard_fails_eval(
    corruption, cache_gib, server, indicator_run, cache_directory, monkeypatch, capsys
):
    monkeypatch.setenv("FG_DIST_SHARD_CACHE_GIB", cache_gib)
    server.supports_ranges, shard = False, server.directory / "val/000001.tar"
    content = shard.read_bytes()
    # A tar that is truncated between two samples looks complete.
    boundary = Split(server.directory / "val").manifest.shards[1].offsets[1]
    shard.write_bytes(
        content[:boundary] if corruption == "short" else content[:4000] + b"bad" + content[4003:]
    )
    if corruption == "missing":
        shard.unlink()
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(indicator_run), "--data", f"{server.url}/val"])
    output = capsys.readouterr()
    assert not output.out
    assert f"error: {server.url}/val/000001.tar" in output.err
    assert len(list(cache_directory.glob("[!.]*"))) == int(
        cache_gib
    )  # The first shard, and nothing of the second.
    with pytest.raises(InputError, match=r"truncated: \S+/val/000001\.tar$"):
        verify_splits(f"{server.url}/val")


def test_corrupt_cached_shard_is_replaced(server, shards, cache_directory):
    read_image_bytes(f"{server.url}/train")
    for path in cache_directory.glob("*.tar"):
        path.write_bytes(b"bad")
    assert read_image_bytes(f"{server.url}/train") == read_image_bytes(shards / "train")
    assert all(path.stat().st_size > 3 for path in cache_directory.glob("*.tar"))


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_cache_respects_size_limit_and_shards_in_use(
    supports_ranges, server, shards, cache_directory, monkeypatch
):
    server.supports_ranges, local = supports_ranges, Split(shards / "train")
    max_bytes = max(shard.size for shard in local.manifest.shards) + 1
    monkeypatch.setenv("FG_DIST_SHARD_CACHE_GIB", str(max_bytes / 2**30))
    splits = [Split(f"{server.url}/train") for _ in range(4)]

    def read_and_measure(index):
        assert splits[index % 4][index % 20].members["jpg"] == local[index % 20].members["jpg"]
        return get_cache_size(cache_directory) if index >= 20 else 0

    read_and_measure(0)
    cached_paths = list(cache_directory.glob("*.tar"))
    with ThreadPoolExecutor(4) as pool:
        assert 0 < max(pool.map(read_and_measure, range(0, 280, 7))) <= max_bytes
    assert list(cache_directory.glob("*.tar")) == cached_paths


def test_cache_evicts_least_recently_used_shard(server, cache_directory, monkeypatch):
    first, second, third = Split(server.directory / "train").manifest.shards
    monkeypatch.setenv("FG_DIST_SHARD_CACHE_GIB", str((first.size + second.size + 1) / 2**30))
    monkeypatch.setattr(shard_cache, "IN_USE_SECONDS", 0)
    split = Split(f"{server.url}/train")
    (cache_directory / "user-1.tar").write_text("user")
    for index in (0, 8, 1, 16):
        split[index].load()
        for path in cache_directory.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 1))  # Modification times have a coarse resolution.
    assert {path.name.partition("-")[0] for path in cache_directory.glob("*.tar")} == {
        first.sha256,
        third.sha256,
        "user",
    }


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1/train", "http://127.0.0.1/train?token=secret"])
def test_url_secret_is_rejected_and_redacted(url):
    with pytest.raises(InputError, match="plain URL") as error:
        Split(url)
    assert "secret" not in str(error.value)


def test_unknown_url_scheme_is_rejected():
    with pytest.raises(InputError, match="htp://"):
        Split("htp://127.0.0.1/train")


def test_invalid_cache_size_is_rejected(monkeypatch):
    monkeypatch.setenv("FG_DIST_SHARD_CACHE_GIB", "10GB")
    with pytest.raises(InputError, match="FG_DIST_SHARD_CACHE_GIB"):
        Split("http://127.0.0.1/train")


def test_retry_after_header_is_honored(server, run_cli, run_failing_cli):
    server.faults = [(429, "Retry-After", "0")] * remote.MAX_ATTEMPTS + [(503, "Retry-After", "1")]
    start_time = time.monotonic()
    assert "intact" in run_cli("shards", "verify", f"{server.url}/val")
    assert time.monotonic() - start_time >= 1
    server.faults = [(429, "Retry-After", "86400")]
    assert "429" in run_failing_cli("shards", "verify", f"{server.url}/val")


def test_signed_redirect_is_followed_verbatim(server, run_cli):
    signed_path = "/val/manifest.json?signature=a%2Fb%3D%7E&name=%28x%29"
    server.faults = [(302, "Location", server.url + signed_path)]
    assert "intact" in run_cli("shards", "verify", f"{server.url}/val")
    assert server.requests[1] == signed_path


def test_public_bucket_needs_no_credentials(bucket, run_cli, run_failing_cli, tmp_path, monkeypatch):
    client = boto3.Session().client("s3", region_name="us-east-1")
    for entry in client.list_objects_v2(Bucket="images", Prefix="my shards/val")["Contents"]:
        client.put_object_acl(Bucket="images", Key=entry["Key"], ACL="public-read")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("HOME", str(tmp_path))
    s3fs.S3FileSystem.clear_instance_cache()
    assert "intact, 11 images" in run_cli("shards", "verify", f"{bucket}/val")
    assert "credentials" in run_failing_cli("shards", "verify", f"{bucket}/train")
