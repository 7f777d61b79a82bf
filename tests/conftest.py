import os
import sys

import httpx
import pytest
from helpers import CORPUS, background, free_port, save_image, wait_for_port
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Also keeps the tests away from the developer's Prefect server and from a CI job's own outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in list(os.environ):
        if name.startswith(("PREFECT_", "GITHUB_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / ".prefect"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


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
