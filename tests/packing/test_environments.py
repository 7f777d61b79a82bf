"""File systems, containers and scripts that are less obliging than a developer's machine."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import leftovers, pack, program, run, update


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP])
def test_a_file_system_without_permissions_or_links(monkeypatch, code):
    for name in ("chmod", "chown", "link"):
        monkeypatch.setattr(os, name, refusing(code))
    assert [update([number])[0] for number in range(2)] == [0, 1]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks(monkeypatch, code):
    for name in ("lockf", "flock", "fcntl"):
        monkeypatch.setattr(fcntl, name, refusing(code))
    with subprocess.Popen(["sleep", "2"]) as holder:
        Path(".out.h5.claim").write_text(f"{socket.gethostname()} {holder.pid}")
        threading.Thread(target=holder.wait).start()
        assert update([1])[0] == 1 and holder.returncode == 0
    assert os.listdir() == ["out.h5"]


def test_workers_are_as_many_as_the_containers_quota():
    script = "import h5press, os, time; ds = h5press.pack_to_hdf(range(200), 'out.h5', lambda row: time.sleep(0.005) or os.getpid()); print(set(ds) == {os.getpid()})"
    quota = "mount -t tmpfs none /sys/fs/cgroup && echo '100000 100000' > /sys/fs/cgroup/cpu.max"
    if subprocess.run([program("unshare"), "--mount", "sh", "-c", quota], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    command = ["unshare", "--mount", "sh", "-c", f'{quota} && "$0" -c "$1"', sys.executable, script]
    assert subprocess.check_output(command, text=True) == "True\n"


def test_a_local_cluster_needs_no_main_guard():
    Path("script.py").write_text(
        "import os, h5press\nprint('ran', flush=True)\n"
        "ds = h5press.pack_to_hdf(range(50), 'out.h5', lambda row: os.getpid(), cluster='local', num_workers=2)\n"
        "assert len(ds) == 50 and os.getpid() not in list(ds)"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "ran\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a checkout away")
def test_the_commit_of_a_checkout_that_another_user_owns(photos):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    for path in (".", ".git"):
        shutil.chown(path, "nobody")
    assert pack(photos, expect_commit=commit).attrs["commit"] == commit


@pytest.mark.parametrize(
    "source", ["{'x': np.ones((1000, 1000)), 'y': np.ones(1000)}", "None, arrays={'x': 'x.npy'}, compression='lz4'"]
)
def test_a_limit_on_the_size_of_files_is_a_full_disk(source):
    script = (
        "import resource, numpy as np, h5press\nnp.save('x.npy', np.random.rand(99, 99, 99))\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)\nh5press.pack_to_hdf(hdf_fpath='out.h5', dataset={source})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "FileError: The disk is full" in done.stderr and not leftovers()


def test_a_page_replaces_only_a_page():
    pack([1])
    for name in ("t.csv", "index.html"):
        Path(name).write_text("mine")
        assert (
            "would overwrite" in run("show", "out.h5", "--html", name, status=2).stderr
            and Path(name).read_text() == "mine"
        )
    for _ in range(2):
        run("show", "out.h5", "--html", "page.html")
