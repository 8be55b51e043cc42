import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support import kernels
from tests.support.processes import COMMAND, until

ROOT = Path(__file__).parents[2]


def start(folder, *arguments, command=COMMAND):
    """The demo, and a way to list the processes that came from it."""
    mark = uuid.uuid4().hex
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    demo = subprocess.Popen([*command, "demo", *arguments], cwd=folder, env=os.environ | {"DEMO_MARK": mark}, **pipes)

    def processes():
        return subprocess.run(["ps", "axeww"], capture_output=True, text=True, check=True).stdout.count(mark)

    return demo, processes


def test_from_a_wheel_it_learns_accounts_for_every_visitor_and_leaves_nothing_running(tmp_path):
    build = [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel]
    subprocess.run(install, check=True, capture_output=True)
    kernels.copy_into(package := tmp_path / "site" / "stream")
    shutil.rmtree(package / "__pycache__")  # it compiles these few itself
    command = ["env", f"PYTHONPATH={tmp_path / 'site'}", tmp_path / "site" / "bin" / "mvt-stream"]

    demo, processes = start(tmp_path, "--visitors", "30000", "--json", command=command)
    out, err = demo.communicate(timeout=300)
    assert demo.returncode == 0, err
    result = json.loads(out)
    assert result["converted"] + result["unconverted"] == result["visitors"] == 30_000
    assert result["regret"] < 0.8
    assert (result["best_converting"]["discount"], result["best"]["discount"]) == ("20%", "10%")
    assert result["best_rate"] < result["best_converting_rate"]
    assert result["true_best_value"] > 1.1 * result["best_converting_value"]
    assert result["best_value"] > result["random_value"]
    assert result["total_value"] > 20 * result["converted"]
    assert {"slot": "image", "variant": "video", "metric": "page_error"} in result["withdrawn"]
    assert "discount" in (tmp_path / "demo-report.html").read_text()
    assert list(package.glob("__pycache__/*.nbi")), "it ran the checkout's code, not the wheel's"
    assert processes() == 0


def test_it_simulates_the_users_own_page_and_says_how(tmp_path):
    (tmp_path / "own.toml").write_text(
        'name = "own"\nwindow = "7d"\nattribution = "visitor"\nforbid = [{ a = "[/x]" }]\n'
        '[slots]\na = ["[/x]", "[bold]"]\nb = ["1", "2", "3"]\n[context]\ndevice = ["mobile", "desktop"]\n'
        '[holdout]\nshare = 0.1\nlayout = { a = "[bold]", b = "1" }\n[goal]\nsignals = ["seen", "clicked"]\n'
        '[guardrails]\nclicked = { at_least = "-90%" }\nerror = { at_most = "+50%" }\n'
    )
    demo, _ = start(tmp_path, "--experiment", "own.toml", "--visitors", "1500")
    out, err = demo.communicate(timeout=300)
    assert demo.returncode == 0, err
    assert "scaled to seconds" in " ".join(err.split())
    assert "Found      'a=[bold]' b=" in out
    assert "= all 1,500" in out


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, how):
    # A run in a shell's background would otherwise hand on its order to ignore Ctrl-C.
    demo, processes = start(tmp_path, command=["env", "--default-signal=INT", *COMMAND])
    until(lambda: processes() == 3)
    demo.send_signal(how)
    assert "Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode == (130 if how == signal.SIGINT else -how)
    until(lambda: processes() == 0, 10)
