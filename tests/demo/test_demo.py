import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from itertools import islice
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace

from stream import Admin, InputError
from stream.cli.demo import demo as demo_command
from stream.kafka.addressed import append
from stream.kafka.embedded import embedded_settings
from tests.support import kernels
from tests.support.broker import free_port
from tests.support.processes import COMMAND, until

ROOT = Path(__file__).parents[2]
# A run in a shell's background would otherwise hand on its order to ignore Ctrl-C.
INTERRUPTIBLE = ["env", "--default-signal=INT", *COMMAND]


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
    for kind in ("html", "css", "js", "svg"):  # of the console and the report
        packed, own = (
            sorted(path.name for path in (top / "stream").rglob(f"*.{kind}")) for top in (tmp_path / "site", ROOT)
        )
        assert packed == own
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
    assert result["best_value"] > result["random_value"] > result["control_value"]
    assert result["total_value"] > result["random_value"] * result["visitors"]
    assert result["total_value"] > 20 * result["converted"]
    assert {"slot": "image", "variant": "video", "metric": "page_error"} in result["withdrawn"]
    assert "discount" in (tmp_path / "demo-report.html").read_text()
    assert list(package.glob("__pycache__/*.nbi")), "it ran the checkout's code, not the wheel's"
    assert processes() == 0


def test_it_simulates_the_users_own_page_and_says_how(tmp_path):
    (tmp_path / "own.toml").write_text(
        'name = "own"\nwindow = "7d"\nattribution = "visitor"\nforbid = [{ a = "[/x]" }]\nshare = 0.5\n'
        '[slots]\na = ["[/x]", "[bold]"]\nb = ["1", "2", "3"]\n[context]\ndevice = ["mobile", "desktop"]\n'
        'basket = "number"\ncountry = "text"\n'
        '[holdout]\nshare = 0.1\nlayout = { a = "[bold]", b = "1" }\n[goal]\nsignals = ["seen", "clicked"]\n'
        '[guardrails]\nclicked = { at_least = "-90%" }\nerror = { at_most = "+50%" }\n'
    )
    demo, _ = start(tmp_path, "--experiment", "own.toml", "--visitors", "1500")
    out, err = demo.communicate(timeout=300)
    assert demo.returncode == 0, err
    assert "scaled to seconds" in " ".join(err.split())
    assert "Found      'a=[bold]' b=" in out
    assert "= all 1,500" in out
    totals = dict(re.findall(r"^  (\S.*?) +(\d+)  █+$", out, re.M))
    assert f" {totals['mvt-stream, learning as it served']} converted + " in out
    assert int(totals["Today's page"]) <= int(totals["The best layout, had it been known"]) < 1_500
    assert "basket" in (tmp_path / "demo-report.html").read_text()


def test_with_the_console_each_control_changes_what_shoppers_see_until_ctrl_c(tmp_path):
    port = free_port()
    demo, processes = start(tmp_path, "--console", "--port", str(port), "--json", command=INTERRUPTIBLE)
    console = f"http://127.0.0.1:{port}"
    http = httpx.Client(base_url=console, headers={"Origin": console}, timeout=120, trust_env=False)

    def shop():
        return http.get("/api/experiments/shop").json()

    def control(name, **form):
        form |= {"version": admin.standing("shop").version, "step": "confirm"}
        assert http.post(f"/experiments/shop/do/{name}", data=form).status_code == 303

    def prints(text):
        assert any(text in line for line in islice(demo.stderr, 40)), text

    try:
        addresses = json.loads("".join(islice(demo.stdout, 4)))
        assert addresses["console"] == console
        children = subprocess.run(["ps", "-ww", "-o", "args", "--ppid", str(demo.pid)], capture_output=True, text=True)
        settings = embedded_settings(re.search(r"learner (\S+)", children.stdout)[1])
        admin = Admin(settings)
        until(lambda: shop().get("learner_running"))

        control("pause")
        prints("100% see title=plain image=none discount=none button=red")
        page = admin.definition("shop").experiment
        edited = replace(page, slots=page.slots | {"button": ["red", "blue", "green"]})
        assert {result.state for result in admin.apply([edited, replace(page, name="new")])} == {"done"}
        until(lambda: f"curl {addresses['worker']}/v1/decide" in http.get("/experiments/new").text)
        until(lambda: shop()["experiment"]["slots"] == edited.slots)
        control("ship", slot=list(page.slots), variant=["urgent", "product", "20%", "green"])
        control("resume")
        prints("100% see title=urgent image=product discount=20% button=green")
        until(lambda: (shop()["report"] or {}).get("impressions"))

        # Once the broker drops the first trials, the report can only go on from a new start.
        append(settings, settings.trials, [("filler", random.Random(n).randbytes(900_000)) for n in range(6)])
        prints("starts over")
        until(lambda: ("demo", "forget all that was learned") in [(e["by"], e["what"]) for e in shop()["history"]])
        until(lambda: ((now := shop())["report"] or {}).get("impressions") and not now["analysis_failure"])
        assert processes() == 5

        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.communicate(timeout=60)[1]
        assert demo.returncode == 130
        until(lambda: processes() == 0, 10)
    finally:
        demo.kill()


def test_options_that_cannot_work_are_refused_before_anything_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for named, options in [
            ("--visitors", {"console": True, "visitors": 5}),
            ("--html", {"console": True, "html": Path("report.html")}),
            ("add --console", {"port": 0}),
            ("--port: cannot listen", {"console": True, "port": taken.getsockname()[1]}),
        ]:
            with pytest.raises(InputError, match=named):
                demo_command(**options)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, how):
    demo, processes = start(tmp_path, command=INTERRUPTIBLE)
    until(lambda: processes() == 3)
    demo.send_signal(how)
    assert "Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode == (130 if how == signal.SIGINT else -how)
    until(lambda: processes() == 0, 10)
