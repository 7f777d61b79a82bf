"""`h5press serve` and `h5press trigger`, with the Prefect UI in a real browser."""

import contextlib
import hmac
import http.server
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from helpers import ROOT, background, flip_byte, free_port, is_gone, needs_model, run, run_json, save_image, wait_for
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import h5press
from h5press.flows.serving import deployment_names

PACKS = {"flows": {"name": {"any_": ["h5press-pack"]}}}
SLOW = """import os, pathlib, time
rows = range(99)
def f(row):
    if row > 40:
        pathlib.Path(__file__).with_name("busy").write_text(f"{os.getpid()} {os.getppid()}")
        time.sleep(600)
    return row
"""


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    for number in range(12):
        save_image(folder / "photos" / ("cat", "dog")[number % 2] / f"{number}.png", number)
    (folder / "slow.py").write_text(SLOW)
    (folder / "photos.yaml").write_text("source: photos\noutput: photos.h5\nverify_schedule: 0 0 1 7 *\n")
    (folder / "slow.yaml").write_text("source: slow.py:rows\ntransform: slow.py:f\noutput: slow.h5\nnum_workers: 1\n")
    (folder / "later.yaml").write_text("source: unmounted\noutput: later.h5\n")
    shutil.copytree(ROOT / "examples" / "chain", folder / "chain")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    command = [
        sys.executable,
        "-m",
        "h5press.cli",
        "serve",
        "photos.yaml",
        "slow.yaml",
        "later.yaml",
        "chain/distinct.yaml",
        "--port",
        port,
    ]
    with background(
        command, folder / "log", cwd=folder, env=environment | {"PREFECT_HOME": str(folder / "home")}
    ) as process:
        wait_for(lambda: f"The UI is at http://127.0.0.1:{port}" in (folder / "log").read_text())
        auth = tuple((folder / f"home/h5press-{port}.password").read_text().strip().split(":"))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", auth=auth, timeout=60) as api:
            yield SimpleNamespace(
                process=process, auth=auth, folder=folder, api=api, commit=commit, url=f"http://127.0.0.1:{port}"
            )
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(180) == 0
        wait_for(lambda: all(map(is_gone, family)), 60)


@pytest.fixture
def served(serving, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"{serving.url}/api")
    monkeypatch.setenv("PREFECT_HOME", str(serving.folder / "home"))
    (serving.folder / "busy").unlink(missing_ok=True)
    return serving


def test_a_source_that_is_missing_is_named_at_the_start(serving):
    warnings = [line for line in (serving.folder / "log").read_text().splitlines() if "will fail until" in line]
    assert len(warnings) == 1 and warnings[0].startswith(f"later.yaml: {serving.folder}/unmounted does not exist")


def runs_of(api, name):
    return api.post(
        "/flow_runs/filter",
        json={**PACKS, "deployments": {"name": {"any_": [name]}}, "sort": "EXPECTED_START_TIME_DESC"},
    ).json()


@pytest.fixture
def page(served, browser):
    """Logged in, at the overview."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.route(re.compile(rf"^(?!{served.url})"), lambda route: route.abort())
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    page.goto(re.search(r"each pack is at (\S+)", (served.folder / "log").read_text())[1])
    expect(page.get_by_role("columnheader", name="last run")).to_be_visible()
    return page


def test_a_triggered_run_completes_and_is_seen_in_the_ui(served, page):
    summary = run_json(
        "trigger",
        "photos",
        "--set",
        "size=8",
        "--expect-commit",
        served.commit,
        env=os.environ | {"GITHUB_OUTPUT": "outputs"},
    )
    ds = h5press.HDFDataset(served.folder / "photos.h5")
    assert (summary["digest"], ds.attrs["commit"], ds[0, "image"].shape) == (ds.digest, served.commit, (3, 8, 8))
    assert f"digest={ds.digest}" in Path("outputs").read_text()
    assert (
        "photos Completed: photos.h5: written; source A folder of images, 2 classes; rows 12"
        in (served.folder / "log").read_text()
    )
    page.goto(f"{summary['url']}?tab=Task+Runs")
    for stage in ("plan", "scan", "infer", "create", "fill", "checksum", "check", "attributes"):
        expect(page.get_by_role("link", name=stage, exact=True).first).to_be_visible()
    page.goto(f"{summary['url']}?tab=Artifacts")
    page.get_by_text("photos: written, 12 rows").first.wait_for()
    page.get_by_text("photos-report").first.click()
    expect(page.get_by_text(ds.digest).first).to_be_visible()
    expect(page.locator("img[alt=sample]")).to_have_count(6)


def test_runs_from_the_ui_and_the_overview_of_their_packs(served, page):
    def ended(name):
        return wait_for(lambda: next((r for r in runs_of(served.api, name)[:1] if r["end_time"]), None))

    def states():
        page.goto(overview)
        rows = page.locator("tbody tr")
        rows.first.wait_for()
        return {cells[0]: cells[1:] for cells in (row.locator("td").all_inner_texts() for row in rows.all())}

    overview, deployments = (
        re.search(r"each pack is at (\S+)", (served.folder / "log").read_text())[1],
        served.api.post("/deployments/filter", json=PACKS).json(),
    )
    addresses = {found["name"]: f"{served.url}/deployments/deployment/{found['id']}" for found in deployments}
    page.goto(addresses["later"])
    page.get_by_role("button", name="Run", exact=True).click()
    with page.expect_response("**/create_flow_run"):
        page.get_by_text("Quick run").click()
    page.goto(f"{addresses['photos']}/run")
    page.locator("input[name=name]").fill("first-try")
    expect(page.get_by_label("Select Decode")).to_have_text("as in the recipe")
    page.get_by_text("Split (Optional)").locator("xpath=ancestor::div[fieldset][1]").locator("textarea").fill("val=0.5")
    with page.expect_response("**/create_flow_run"):
        page.get_by_role("button", name="Submit").click()
    assert (ended("later")["name"], ended("photos")["name"]) == ("later", "first-try")
    assert 0 < len(h5press.HDFDataset(served.folder / "photos.h5", split="val")) < 12
    wait_for(lambda: (found := states())["later"][0] == "failed" and found["photos"][0].startswith("stale"))
    assert (states()["photos"][2].split()[0], states()["later"][4]) == ("12", "Failed")
    assert "▇" in states()["photos"][3] and "unmounted does not exist" in page.inner_text("body")
    flip_byte(served.folder / "photos.h5", h5press.LazyArray(served.folder / "photos.h5/label").layout.offset)
    run("trigger", "h5press-verify/photos", status=1)
    wait_for(lambda: states()["photos"][0] == "failed to verify")
    assert "column 'label'" in page.inner_text("body") and "an exception" not in page.inner_text("body")
    (served.folder / "photos.h5").unlink()


def test_failures_each_have_their_own_message(served):
    for arguments, environment, status, message in (
        (["photos", "--expect-commit", "0" * 40], {}, "failed", f"is at commit {served.commit}"),
        (["fotos"], {}, "not-found", "The server has: distinct, later, photos, slow"),
        (["photos"], {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}, "unreachable", "cannot be reached"),
    ):
        done = run("trigger", *arguments, "--json", status=1, env=os.environ | environment)
        assert json.loads(done.stdout)["status"] == status and message in done.stderr
    log = (served.folder / "log").read_text()
    assert "photos Failed: " in log and f"is at commit {served.commit}" in log and "Traceback" not in log
    flow_id = served.api.post("/flows/", json={"name": "h5press-pack"}).json()["id"]
    served.api.post("/deployments/", json={"name": "unserved", "flow_id": flow_id, "enforce_parameter_schema": False})
    assert "No worker took the run" in run("trigger", "unserved", "--start-timeout", "1", status=1).stderr
    assert runs_of(served.api, "unserved")[0]["state_type"] == "CANCELLED"
    assert "timed out" in run("trigger", "unserved", "--timeout", "1", status=1).stderr


@pytest.mark.parametrize(
    ("how", "state", "message"),
    [
        ("ui", "CANCELLED", "was cancelled"),
        ("interrupt", "CANCELLED", "Interrupted"),
        ("kill", "CRASHED", "The run crashed"),
    ],
)
def test_a_run_that_is_stopped(served, how, state, message):
    busy = served.folder / "busy"
    with background(["h5press", "trigger", "slow"], "log") as trigger:
        worker, flow = (
            psutil.Process(int(pid)) for pid in wait_for(lambda: busy.exists() and busy.read_text()).split()
        )
        if how == "ui":
            served.api.post(
                f"/flow_runs/{runs_of(served.api, 'slow')[0]['id']}/set_state", json={"state": {"type": "CANCELLING"}}
            )
        elif how == "interrupt":
            trigger.send_signal(signal.SIGTERM)
        else:
            flow.kill()
        wait_for(lambda: is_gone(worker), 60)
        assert trigger.wait(180) == 1
    assert message in Path("log").read_text() and list(served.folder.glob(".slow.h5.work/*.head"))
    wait_for(lambda: runs_of(served.api, "slow")[0]["state_type"] == state)
    chosen = {"flow_run_id": {"any_": [runs_of(served.api, "slow")[0]["id"]]}}
    wait_for(lambda: "work is kept" in served.api.post("/logs/filter", json={"logs": chosen}).text, 60)
    wait_for(lambda: "RUNNING" not in served.api.post("/task_runs/filter", json={"task_runs": chosen}).text, 60)
    assert "Crash detected" not in served.api.post("/logs/filter", json={"logs": chosen}).text
    wait_for(lambda: f"slow {state.capitalize()[:6]}" in (served.folder / "log").read_text(), 60)


def test_a_schedule_fires_twice_and_picks_up_a_new_file_and_new_code(served):
    Path("data").mkdir()
    np.save("data/a.npy", 1)
    Path("steps.py").write_text("def f(row): return 1")
    Path("growing.yaml").write_text(
        "source: data\noutput: out.h5\ntransform: steps.py:f\nschedule: 2s\nverify_schedule: 20s\ntimezone: Europe/Paris"
    )

    def completed(flow):
        chosen = {
            "flows": {"name": {"any_": [flow]}},
            "deployments": {"name": {"any_": ["growing"]}},
            "flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
        }
        return served.api.post("/flow_runs/filter", json={**chosen, "sort": "START_TIME_ASC"}).json()

    with background(["h5press", "serve", "growing.yaml"], "log") as process:
        wait_for(lambda: completed("h5press-pack"))
        np.save("data/b.npy", 2)
        Path("steps.py").write_text("def f(row): return 2")
        wait_for(
            lambda: (
                list(h5press.HDFDataset("out.h5")) == [2, 2]
                and completed("h5press-verify")
                and completed("h5press-pack")[1:]
            )
        )
        process.terminate()
        process.wait(180)
    runs = completed("h5press-pack")
    assert all(earlier["end_time"] <= later["start_time"] for earlier, later in zip(runs, runs[1:]))
    assert any(found["state_name"] == "Skipped" for found in runs_of(served.api, "growing"))


@pytest.mark.parametrize("line", ["schedule: whenever", "schedule: 1h\ntimezone: Mars/Base"])
def test_a_bad_schedule_is_refused_before_anything_starts(line):
    Path("r.yaml").write_text(f"source: a\noutput: b.h5\n{line}")
    assert "is not a schedule" in run("serve", "r.yaml", status=2).stderr


def test_no_one_else_is_let_in(served):
    password, asked = served.auth[1], f"{served.url}/api/flows/filter"
    (kept,) = (served.folder / "home").glob("*.password")
    assert kept.stat().st_mode & 0o777 == 0o600 and password not in (served.folder / "log").read_text()
    post = partial(httpx.post, asked, timeout=60)
    assert [post(auth=auth).status_code for auth in (None, ("h5press", "x"), served.auth)] == [401, 401, 200]
    for headers, status in (
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com", "Origin": "http://127.0.0.1.example.com"}, 403),
        ({"Origin": served.url}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
    ):
        assert post(auth=served.auth, headers=headers).status_code == status
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{served.url[4:]}/api/events/out", origin="https://example.com", proxy=None, open_timeout=60)
    link = re.search(r"The UI is at (\S+)", (served.folder / "log").read_text())[1]
    expired = "1." + hmac.digest(":".join(served.auth).encode(), b"1", "sha256")[:16].hex()
    pages = [httpx.get(url, timeout=60).text for url in (link, link[:-4] + "0000", f"{served.url}/enter/{expired}")]
    assert ["localStorage" in page for page in pages] == [True, False, False]
    done = run("trigger", "photos", status=1, env=os.environ | {"PREFECT_HOME": "another"})
    assert "refused the credentials" in done.stderr


def test_the_ui_needs_no_writable_install(served):
    assert (served.folder / "home/ui/v2/index.html").exists()


def test_runs_can_be_started_while_others_write(served):
    flow = served.api.post("/flows/", json={"name": "h5press-pack"}).json()["id"]
    deployment = served.api.post("/deployments/", json={"name": "idle", "flow_id": flow}).json()["id"]

    def start(_):
        address = f"{served.url}/api/deployments/{deployment}/create_flow_run"
        return httpx.post(address, json={}, auth=served.auth, timeout=120).status_code

    with (
        background(["h5press", "pack", served.folder / "photos", "out.h5"], "log") as packing,
        ThreadPoolExecutor(8) as pool,
    ):
        statuses = list(pool.map(start, range(130)))
        assert set(statuses) == {201} and packing.wait(180) == 0
    served.api.delete(f"/deployments/{deployment}")


@contextlib.contextmanager
def proxy_that_times_out(url):
    """Gives a 504 in place of the answer to the first request that starts a run, and to every third look at one."""
    starts, looks = itertools.count(), itertools.count()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            fails = self.command == "GET" and "/flow_runs/" in self.path and next(looks) % 3 == 1
            fails |= self.path.endswith("/create_flow_run") and next(starts) == 0
            answer = httpx.request(self.command, url + self.path, content=body, headers=headers, timeout=None)
            answer = httpx.Response(504) if fails else answer
            self.send_response(answer.status_code)
            self.end_headers()
            self.wfile.write(answer.content)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/api"
        server.shutdown()
    assert next(starts) > 1 and next(looks) > 2


def test_a_run_and_its_trigger_outlast_a_restart_and_a_504(served):
    def server_process():
        return next(
            p for p in psutil.Process(served.process.pid).children() if "h5press.flows.server_process" in p.cmdline()
        )

    Path("steps.py").write_text(
        "import pathlib, time\ndef f(row):\n    pathlib.Path(__file__).with_name('begun').touch()\n"
        "    while not pathlib.Path(__file__).with_name('go').exists(): time.sleep(0.1)\n    return row"
    )
    command = [
        "h5press",
        "trigger",
        "photos",
        "--set",
        f"transform={Path.cwd()}/steps.py:f",
        "--set",
        f"output={Path.cwd()}/out.h5",
    ]
    earlier = {found["id"] for found in runs_of(served.api, "photos")}
    with proxy_that_times_out(served.url) as proxied:
        environment = os.environ | {"PREFECT_API_URL": proxied, "PREFECT_API_AUTH_STRING": ":".join(served.auth)}
        with background(command, "log", env=environment) as trigger:
            wait_for(Path("begun").exists)
            (started,) = (found for found in runs_of(served.api, "photos") if found["id"] not in earlier)
            lease = started["state"]["state_details"]["deployment_concurrency_lease_id"]
            (first := server_process()).kill()
            wait_for(lambda: is_gone(first))
            renewal = f"{served.url}/api/v2/concurrency_limits/leases/{lease}/renew"
            assert httpx.post(renewal, json={"lease_duration": 300}, auth=served.auth, timeout=240).status_code == 204
            Path("go").touch()
            assert trigger.wait(180) == 0, Path("log").read_text()
    assert len(h5press.HDFDataset("out.h5")) == 12


def test_the_example_chain_redoes_only_the_edited_photos(served):
    def evaluated():
        last = run_json("trigger", "distinct")
        artifacts = served.api.post(
            "/artifacts/filter", json={"artifacts": {"type": {"any_": ["result"]}}, "sort": "CREATED_DESC", "limit": 3}
        ).json()
        summaries = [json.loads(data) if isinstance(data := found["data"], str) else data for found in artifacts]
        return last["rows"], [summary["evaluated"] for summary in reversed(summaries)]

    needs_model("facebook/dinov2-small", "model.safetensors")
    count, photos = int(os.environ.get("CHAIN_PHOTOS", 200)), served.folder / "chain" / "photos"
    for number in range(count):
        save_image(photos / "ab"[number % 2] / f"{number}.png", number)
    assert evaluated() == (count, [count] * 3)
    for number in (edited := range(0, count, 500)):
        save_image(photos / "a" / f"{number}.png", count + number)
    _, (first, second, third) = found = evaluated()
    print(found)
    assert first == len(edited) <= third <= second <= 32 * len(edited)
    assert run("status", served.folder / "chain" / "distinct.yaml").stdout.split()[6] == "current"


def test_recipes_with_one_name_are_served_under_those_of_their_folders():
    assert deployment_names(["a/train.yaml", "b/train.yaml", "b/данные.yaml"]) == ["a-train", "b-train", "данные"]
