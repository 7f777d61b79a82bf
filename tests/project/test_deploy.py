"""The samples in deploy/."""

import configparser
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, background, free_port, pack, program, run, run_json, wait_for_port

pytestmark = pytest.mark.integration

DEPLOY = ROOT / "deploy"


def test_the_workflows_pass_actionlint():
    subprocess.run([program("actionlint"), *DEPLOY.glob("ci/github-*.yml")], check=True)
    assert {"rebuild-on-server", "pack-on-runner"} < yaml.safe_load((DEPLOY / "ci/gitlab-ci.yml").read_text()).keys()


def test_the_gitlab_jobs_pack_and_then_tell_a_stale_pack(photos):
    def status_of(job):
        (line,) = yaml.safe_load((DEPLOY / "ci/gitlab-ci.yml").read_text())[job]["script"]
        return subprocess.run(line, shell=True).returncode

    Path("photos.yaml").write_text("source: photos\noutput: photos.h5")
    assert list(map(status_of, ("is-current", "pack-on-runner", "is-current"))) == [1, 0, 0]
    (photos / "cat/00.png").unlink()
    assert status_of("is-current") == 1 and '"rows": 12' in Path("summary.json").read_text()


def test_compose_is_valid_and_needs_its_passwords():
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config"]
    given = {"POSTGRES_PASSWORD": "a", "PREFECT_AUTH": "b:c", "DATA": "/srv"}
    assert subprocess.run(command, env=os.environ | given, capture_output=True).returncode == 0
    for name in given:
        assert subprocess.run(command, env=os.environ | given | {name: ""}, capture_output=True).returncode != 0


def test_the_servers_unit_needs_a_password():
    unit = configparser.ConfigParser(interpolation=None, strict=False)  # a unit may repeat a key
    unit.read(DEPLOY / "systemd/prefect-server.service")
    guard = shlex.split(unit["Service"]["ExecStartPre"])
    statuses = [
        subprocess.run(guard, env=os.environ | {"PREFECT_SERVER_API_AUTH_STRING": given}).returncode
        for given in ("a:b", "", "a:")
    ]
    assert statuses == [0, 1, 1]


@pytest.fixture
def postgres():
    binaries, port = Path(program("initdb", "/usr/lib/postgresql/*/bin/initdb")).resolve().parent, free_port()
    user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "nobody")
        subprocess.run(
            [binaries / "initdb", "-U", "prefect", "-A", "trust", "-E", "UTF8", "--no-sync", folder], check=True, **user
        )
        with background([binaries / "postgres", "-D", folder, "-p", port, "-k", folder, "-F"], "postgres.log", **user):
            wait_for_port(port)
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"


@pytest.fixture
def installed_wheel(tmp_path, monkeypatch):
    for name in ("src", "flows", "tasks"):
        shutil.copytree(ROOT / name, f"checkout/{name}", symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "checkout")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-index",
            "--no-build-isolation",
            "--target",
            "site-packages",
            "./checkout",
        ],
        check=True,
    )
    shutil.rmtree("checkout")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    found = subprocess.check_output(
        [sys.executable, "-c", "import h5press.flows, h5press.tasks; print(h5press.flows.__file__)"], text=True
    )
    assert found.startswith(str(tmp_path))


def test_a_process_work_pool_on_postgresql_from_an_installed_wheel(postgres, installed_wheel, photos, monkeypatch):
    port = free_port()
    Path("photos.yaml").write_text("source: photos\noutput: out.h5")
    shutil.copy(DEPLOY / "prefect.yaml", ".")
    for name, value in {
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        "PREFECT_API_AUTH_STRING": "a:b",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DO_NOT_TRACK": "1",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "H5PRESS_RECIPE": os.path.abspath("photos.yaml"),
    }.items():
        monkeypatch.setenv(name, value)
    server = {"PREFECT_SERVER_API_AUTH_STRING": "a:b", "PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres}
    with background(["prefect", "server", "start", "--port", port, "--no-ui"], "server.log", env=os.environ | server):
        wait_for_port(port)
        subprocess.run(["prefect", "work-pool", "create", "h5press", "--type", "process"], check=True)
        subprocess.run(["prefect", "--no-prompt", "deploy", "--all"], check=True)
        with background(["prefect", "worker", "start", "--pool", "h5press"], "worker.log"):
            assert run_json("trigger", "photos")["digest"] == pack(photos, "local.h5").digest
            assert "Completed" in run("trigger", "h5press-verify/photos").stdout
    run("show", "out.h5", "--html", "page.html")
