"""The flows and `h5press pack`, against real Prefect servers."""

import http.server
import json
import os
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, background, is_gone, leftovers, pack, run, run_json, save_image, wait_for

import h5press
from h5press.packing.progress import LogLines

STAGES = ["plan", "scan", "infer", "create", "fill", "checksum", "check", "attributes"]
SLOW = "import pathlib, time\ndef f(row):\n    if row > 40:\n        pathlib.Path('busy').touch()\n        time.sleep(600)\n    return row\nrows = range(99)\n"


def latest_run(api):
    return api.post("/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()[0]


def of_run(api, what, run_id):
    return api.post(f"/{what}/filter", json={"flow_runs": {"id": {"any_": [run_id]}}}).json()


@pytest.mark.integration
def test_the_embedded_server_keeps_its_runs_and_leaves_nothing_running(photos):
    with background(["h5press", "pack", "photos", "out.h5", "--size", "4", "--num-workers", "2"], "log") as process:
        family = set()
        while process.poll() is None:
            family |= set(psutil.Process(process.pid).children(recursive=True))
            threading.Event().wait(0.05)
        wait_for(lambda: all(map(is_gone, family)), 60)
    assert process.returncode == 0 and len(family) >= 3 and "out.h5: written" in Path("log").read_text()
    script = "import h5press; from h5press.flows import pack; print(pack(h5press.Recipe(source='photos', output='b.h5', size=4)).digest)"
    digest = subprocess.run(
        [sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()
    assert digest == h5press.HDFDataset("out.h5").digest == pack(photos, "c.h5", size=4).digest

    Path("slow.py").write_text(SLOW)
    with background(
        ["h5press", "pack", "slow.py:rows", "killed.h5", "--transform", "slow.py:f", "--num-workers", "1"], "log"
    ) as process:
        wait_for(Path("busy").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_for(lambda: all(map(is_gone, family)), 60)
    database = sqlite3.connect(".prefect/prefect.db")
    assert database.execute("select name, state_type from flow_run order by created").fetchall() == [
        ("out", "COMPLETED"),
        ("b", "COMPLETED"),
        ("killed", "CRASHED"),
    ]
    assert database.execute(
        "select name from task_run where state_type = 'COMPLETED' order by start_time"
    ).fetchall() == [(name,) for name in (*STAGES, *STAGES, "plan")]
    assert not database.execute("select name from task_run where state_type = 'RUNNING'").fetchall()


def test_a_run_has_linked_tasks_a_report_and_its_workers_warnings(api, monkeypatch):
    for name in ("cat/a.png", "<b>*x*|[y](z)\n::error::.png", "cat/b.png"):
        save_image(Path("project/photos", name if "/" in name else f"{name}/c.png"), 0)
    Path("project/photos/cat/bad.png").write_text("no")
    Path("project/neighbour.py").write_text("import warnings\ndef mind(): warnings.warn('mind the gap')")
    Path("project/steps.py").write_text(
        "import neighbour\ndef f(row, api_key):\n    neighbour.mind()\n    print('chatter')\n    return row"
    )
    Path("project/my set.yaml").write_text(
        "source: photos\noutput: out/My Set.h5\ntransform: steps.py:f\ntransform_args: {api_key: hunter2}\nmax_errors: 1"
    )
    monkeypatch.setenv("GITHUB_OUTPUT", "outputs")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    summary = run_json("pack", "project/my set.yaml", "--num-workers", "1")
    assert [summary[key] for key in ("rows", "evaluated", "reused", "skipped", "changed")] == [3, 3, 0, 1, True]
    assert (
        Path("outputs").read_text() == f"digest={summary['digest']}\nrows=3\nchanged=true\n"
        and summary["digest"] in Path("summary.md").read_text()
    )
    flow_run = latest_run(api)
    wait_for(
        lambda: [task["state_type"] for task in of_run(api, "task_runs", flow_run["id"])] == ["COMPLETED"] * len(STAGES)
    )
    tasks = sorted(of_run(api, "task_runs", flow_run["id"]), key=lambda task: task["start_time"])
    assert flow_run["name"] == "project › out › My Set" and [task["name"] for task in tasks] == STAGES
    for before, after in zip(tasks, tasks[1:]):
        assert before["id"] in json.dumps(after["task_inputs"])
    artifacts = of_run(api, "artifacts", flow_run["id"])
    report = next(found["data"] for found in artifacts if "my-set-report" in str(found["key"]))
    assert all(
        part in report
        for part in (summary["digest"], "bad.png", "data:image/", "scan ", "&#60;b&#62;&#42;x&#42;&#124;")
    )
    assert "<b>" not in report
    logs = api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow_run["id"]]}}}).text
    assert (
        f"digest {summary['digest']}" in logs
        and "mind the gap" in logs
        and "hunter2" not in logs + json.dumps(flow_run) + report
    )

    save_image("project/photos/cat/new.png", 1)
    assert "(2 would be evaluated, 3 reused" in run("pack", "project/my set.yaml", "--dry-run").stdout
    assert run_json("pack", "project/my set.yaml", "--transform-args", "api_key=hunter2")["evaluated"] == 1
    flow_run = latest_run(api)
    assert "1 added&#58; cat/new.png" in json.dumps(
        of_run(api, "artifacts", flow_run["id"])
    ) and "hunter2" not in json.dumps(flow_run)


def test_reports_are_told_apart_and_show_text_unless_that_is_forbidden(api):
    for folder, line in (("речь", ""), ("отзывы", "samples: false")):
        Path(folder).mkdir()
        Path(folder, "t.csv").write_text("text,n\n<b>private</b>,1\n")
        Path(folder, "r.yaml").write_text(f"source: t.csv\noutput: train.h5\n{line}")
    Path("last.yaml").write_text("source: отзывы/r.yaml\noutput: last.h5")
    run("pack", "речь/r.yaml", "last.yaml")
    newest = {"artifacts": {"type": {"any_": ["markdown"]}}, "sort": "CREATED_DESC", "limit": 3}
    reports = {
        found["description"].partition("&")[0]: found for found in api.post("/artifacts/filter", json=newest).json()
    }
    assert len({found["key"] for found in reports.values()}) == 3
    assert {name: "&#60;b&#62;private" in found["data"] for name, found in reports.items()} == {
        "речь › train": True,
        "отзывы › train": False,
        "last": False,
    }


def test_code_sources_with_handles_are_built_again_in_each_worker(api):
    Path("data.py").write_text(
        "import os, random, threading\n"
        "class Rows:\n"
        "    def __init__(self): self.lock, self.order = threading.Lock(), random.sample(range(300), 300)\n"
        "    def __len__(self): return 300\n"
        "    def __getitem__(self, row): return self.order[row], os.getpid()\n"
    )
    run("pack", "data:Rows", "out.h5", "--num-workers", "2")
    assert sorted(h5press.HDFDataset("out.h5")["0"]) == list(range(300))
    assert "is a pack of data:Rows, not of" in run("pack", "builtins:dir", "out.h5", status=1).stderr


def test_a_passing_fault_is_retried_and_resumes(api):
    Path("flaky.py").write_text(
        "import os\nrows = range(50)\n"
        "def f(row):\n"
        "    if row == 30 and not os.path.exists('failed'):\n"
        "        open('failed', 'w').close()\n"
        "        raise OSError(5, 'Input/output error')\n"
        "    return row\n"
    )
    summary = run_json("pack", "flaky.py:rows", "out.h5", "--transform", "flaky.py:f", "--num-workers", "0")
    assert (summary["rows"], summary["reused"]) == (50, 30)


@pytest.fixture
def inbox():
    received = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


def test_bad_data_fails_at_once_names_the_file_and_notifies(api, photos, inbox):
    block = "from prefect.blocks.notifications import CustomWebhookNotificationBlock as B; import sys; B(name='n', url=sys.argv[1], json_data={'text': '{{subject}} {{body}}'}).save('alerts')"
    subprocess.run([sys.executable, "-c", block, inbox[0]], check=True)
    (photos / "dog/bad.png").write_text("no")
    done = run("pack", "photos", "out.h5", "--notify", "custom-webhook/alerts", "--json", status=1)
    flow_run = latest_run(api)
    for text in (done.stderr, json.loads(done.stdout)["error"], flow_run["state"]["message"], inbox[1][0]["text"]):
        assert "photos/dog/bad.png (row 12)" in text
    wait_for(lambda: len(of_run(api, "task_runs", flow_run["id"])) == 2)
    assert [task["run_count"] for task in of_run(api, "task_runs", flow_run["id"])] == [1, 1]


@pytest.mark.parametrize("how", ["ui", "terminate"])
def test_cancelling_a_direct_run_stops_the_workers_and_keeps_the_checkpoint(api, how):
    Path("slow.py").write_text(SLOW)
    with background(
        ["h5press", "pack", "slow.py:rows", "out.h5", "--transform", "slow.py:f", "--num-workers", "1"], "log"
    ) as process:
        wait_for(Path("busy").exists)
        family = psutil.Process(process.pid).children()
        if how == "ui":
            api.post(f"/flow_runs/{latest_run(api)['id']}/set_state", json={"state": {"type": "CANCELLING"}})
        else:
            process.terminate()
        assert process.wait(180) == 1
        wait_for(lambda: all(map(is_gone, family)), 60)
    assert "cancelled" in Path("log").read_text() and latest_run(api)["state_type"] == "CANCELLED"
    assert latest_run(api)["state"]["message"].count("work is kept") == 1
    wait_for(
        lambda: {t["state_type"] for t in of_run(api, "task_runs", latest_run(api)["id"])} == {"COMPLETED", "CANCELLED"}
    )
    assert leftovers() == [".out.h5.work"] and not Path("out.h5").exists()


def test_a_signal_does_not_break_into_a_run_that_is_stopping(api):
    Path("stopping.py").write_text(
        "import signal, prefect\n"
        "from h5press.errors import CancelledError\n"
        "from h5press.flows.runs import watched_run\n"
        "@prefect.flow\n"
        "def stopping():\n"
        "    with watched_run():\n"
        "        try:\n"
        "            raise CancelledError\n"
        "        finally:\n"
        "            signal.raise_signal(signal.SIGTERM)\n"
        "            open('saved', 'w').close()\n"
        "stopping()"
    )
    subprocess.run([sys.executable, "stopping.py"], capture_output=True)
    assert Path("saved").exists() and latest_run(api)["state"]["message"] == "The run was cancelled."


def test_a_silent_run_is_marked_as_crashed(api):
    script = (
        "import datetime; from h5press.flows.serving import *; ensure_crash_automation(datetime.timedelta(seconds=10))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    Path("slow.py").write_text(SLOW)
    try:
        with background(["h5press", "pack", "slow.py:rows", "out.h5", "--transform", "slow.py:f"], "log"):
            wait_for(Path("busy").exists)
        wait_for(lambda: latest_run(api)["state_type"] == "CRASHED")
    finally:
        for automation in api.post("/automations/filter", json={}).json():
            api.delete(f"/automations/{automation['id']}")


def test_authentication_is_enforced(api, photos):
    for command in (["pack", "photos", "out.h5"], ["trigger", "photos"]):
        done = run(*command, status=1, env=os.environ | {"PREFECT_API_AUTH_STRING": "admin:wrong"})
        assert "refused the credentials" in done.stderr and not Path("out.h5").exists()


def test_a_run_outlives_a_lease_that_the_server_has_forgotten(api):
    Path("steps.py").write_text("import time\nrows = range(8)\ndef f(row): return time.sleep(1) or row")
    flow = api.post("/flows/", json={"name": "h5press-pack"}).json()["id"]
    recipe = {"source": "steps.py:rows", "transform": "steps.py:f", "output": "out.h5", "num_workers": 0}
    limited = {"name": "leased", "flow_id": flow, "concurrency_limit": 1, "entrypoint": "h5press.flows.graphs.pack"}
    deployment = api.post(
        "/deployments/", json={**limited, "parameters": {"recipe": recipe}, "enforce_parameter_schema": False}
    ).json()["id"]
    run_id = api.post(f"/deployments/{deployment}/create_flow_run", json={}).json()["id"]
    state = api.post(f"/flow_runs/{run_id}/set_state", json={"state": {"type": "PENDING"}}).json()["state"]
    lease = state["state_details"]["deployment_concurrency_lease_id"]
    script = (
        "import sys, prefect.concurrency._leases as leases, prefect.flow_engine as engine, h5press.flows as flows\n"
        "leases._RENEWAL_FRACTION, leases._RENEWAL_MAX_ATTEMPTS = 0.003, 1\n"
        "engine.run_flow(flows.pack, engine.load_flow_run(sys.argv[1]))"
    )
    with background([sys.executable, "-c", script, run_id], "log") as process:
        wait_for(Path(".out.h5.work").exists)
        api.post("/v2/concurrency_limits/decrement-with-lease", json={"lease_id": lease}).raise_for_status()
        assert process.wait(180) == 0 and "lease renewal failed" in Path("log").read_text()
    assert api.get(f"/flow_runs/{run_id}").json()["state_type"] == "COMPLETED"


@pytest.mark.parametrize(
    ("source", "output"), [("raw.jsonl", "notes.txt"), ("a.yaml", "b.yaml"), ("raw.jsonl", "raw.jsonl")]
)
def test_an_output_that_is_another_kind_of_file(api, source, output):
    texts = {
        "raw.jsonl": '{"a": 1}',
        "notes.txt": "mine",
        "a.yaml": "source: raw.jsonl\noutput: a.h5",
        "b.yaml": "output: b.h5",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    assert "overwrite" not in run("pack", source, output, status=1).stderr and Path(output).read_text() == texts[output]


def test_a_shared_upstream_is_one_subflow_and_each_publication_an_event(photos, api):
    Path("base.yaml").write_text("source: photos\noutput: base.h5\n")
    for name in ("left", "right"):
        Path(f"{name}.yaml").write_text(f"source: base.yaml\noutput: {name}.h5\nselect: label\n")
    done = run("pack", "left.yaml", "right.yaml", "--json")
    summaries = json.loads(done.stdout)
    assert done.stderr.count("base.h5: written; ") == 1
    runs = api.post("/flow_runs/filter", json={"flow_runs": {"name": {"any_": ["base", "left", "right"]}}}).json()
    assert sorted((found["name"], bool(found["parent_task_run_id"])) for found in runs) == [
        ("base", True),
        ("left", False),
        ("right", False),
    ]

    def digests():
        wanted = {
            "event": {"name": ["h5press.pack.published"]},
            "resource": {"id_prefix": [f"h5press.pack.{os.getcwd()}"]},
        }
        events = api.post("/events/filter", json={"filter": wanted}).json()["events"]
        return len(events) == 3 and {
            event["resource"]["prefect.resource.name"]: event["payload"]["digest"] for event in events
        }

    assert wait_for(digests) == {
        "base": h5press.HDFDataset("base.h5").digest,
        "left": summaries[0]["digest"],
        "right": summaries[1]["digest"],
    }


def test_the_documented_flow_with_a_task_of_its_own(photos, api):
    code = (ROOT / "docs" / "pipelines.md").read_text("utf-8").split("```python\n")[-1].partition("```")[0]
    Path("own.py").write_text(f"{code}\nprint(pack_with_review(Recipe(source='photos', output='out.h5')).rows)")
    mean, rows = subprocess.check_output([sys.executable, "own.py"], text=True).split()
    assert int(rows) == 12 and float(mean) == pytest.approx(127.5, abs=5)


def test_progress_is_logged_less_often_as_a_stage_goes_on(caplog):
    lines, times = LogLines(), []
    with caplog.at_level("INFO", "h5press"):
        for second in range(36_000):
            lines.update("scan", 5 * second, 200_000, "rows", second)
            times += [second] * (len(caplog.messages) - len(times))
    assert caplog.messages[0] == "scan: 15 of 200,000 rows, 5 rows/s, 11:06:37 left"
    assert times[:3] == [3, 6, 9] and times[-1] - times[-2] == 300
