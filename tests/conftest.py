import collections
import contextlib
import gc
import inspect
import multiprocessing
import os
import sys
import tempfile
import uuid
from pathlib import Path

import httpx
import pytest
import s3fs
from helpers import CORPUS, background, free_port, program, save_image, wait_for, wait_for_port
from hypothesis import HealthCheck, settings
from s3_link import KEY, SECRET, s3_server

from h5press.storage.remote import buckets

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Or each worker of a stock DataLoader would import them, and PyTorch.
multiprocessing.set_forkserver_preload(["h5press.datasets.rows", "h5press.datasets.volumes"])


def pytest_collection_finish():
    gc.freeze()  # or each full collection would look through all the libraries that the tests import


def pytest_itemcollected(item):
    if {"running_server", "serving", "s3_store", "browser"} & set(item.fixturenames):
        item.add_marker("integration")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Also keeps the tests away from the developer's Prefect server and cloud, and from a CI job's own outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in list(os.environ):
        if name.startswith(("PREFECT_", "GITHUB_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("H5PRESS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("H5PRESS_CACHE_SIZE", raising=False)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / ".prefect"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:  # a later test's code that names one of these would depend on it
        if str(inspect.getattr_static(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the public corpus is not beside this checkout")
    return CORPUS


@pytest.fixture
def photos(tmp_path):
    """Twelve images in two classes."""
    for number in range(12):
        save_image(tmp_path / "photos" / ("cat", "dog")[number % 2] / f"{number:02}.png", number)
    return tmp_path / "photos"


@pytest.fixture(scope="session")
def running_server(tmp_path_factory):
    """A stock Prefect server with a password, as a team would have."""
    home, port = tmp_path_factory.mktemp("team"), free_port()
    client = {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api", "PREFECT_API_AUTH_STRING": "admin:sesame"}
    own = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_API_AUTH_STRING": "admin:sesame",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "prefect.server.api.server:create_app",
        "--port",
        str(port),
        "--timeout-keep-alive=60",
    ]
    with background(command, home / "log", env=os.environ | own):
        wait_for_port(port)
        yield client


@pytest.fixture
def api(running_server, monkeypatch):
    """Points the command at the running server, and gives a client for its REST API."""
    for name, value in running_server.items():
        monkeypatch.setenv(name, value)
    with httpx.Client(base_url=running_server["PREFECT_API_URL"], auth=("admin", "sesame"), timeout=60) as client:
        yield client


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-background-networking"])


@pytest.fixture(scope="session")
def s3_store():
    with s3_server(program("weed")) as (link, environment):
        store = s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=f"http://127.0.0.1:{link.port}",
            use_listings_cache=False,
            client_kwargs={"region_name": "us-east-1"},
        )

        def takes_objects(name):
            """It listens before it has anywhere to put them."""
            with contextlib.suppress(OSError):
                store.mkdirs(name, exist_ok=True)
                store.pipe_file(f"{name}/probe", bytes(100_000))
                store.rm_file(f"{name}/probe")
                return True

        wait_for(lambda: takes_objects("data") and takes_objects("public"))
        link.drop = lambda path: store.rm_file(path[1:]) if store.exists(path[1:]) else None
        yield link, environment, store


class Bucket:
    """A prefix of its own, which is filled past the link."""

    def __init__(self, link, store):
        self.link, self.store, self.url = link, store, f"s3://data/{uuid.uuid4().hex}"

    def upload(self, folder):
        files = {f"{self.url}/{path}": path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        self.store.pipe(files)
        self.link.requests.clear()
        return f"{self.url}/{folder}"

    def moved(self):
        """The bytes that came down and went up since the last look."""
        found, self.link.moved = self.link.moved, [0, 0]
        return found

    def names(self, url):
        return sorted(name[len(url) - 4 :] for name in self.store.find(url) if len(name) > len(url) - 4)

    def asked(self):
        """The requests since the last look."""
        kinds = ["list" if "list-type" in path else method for method, path in self.link.requests]
        self.link.requests.clear()
        return dict(collections.Counter(kinds))


@pytest.fixture
def bucket(s3_store, in_own_folder, monkeypatch, tmp_path_factory):
    link, environment, store = s3_store
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    buckets._file_system.cache_clear()
    link.fault = lambda method, path: None
    return Bucket(link, store)
