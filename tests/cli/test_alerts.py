"""The alert rules that are shipped, and the metrics that they read, as Prometheus's own tool sees them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.dashboard import faulty
from tests.support import ROOT, cli, eventually, require

RULES = ROOT / "deploy" / "alerts.yaml"
SERVICE = 'shop "a"\\b\nc'


def promtool(*arguments, **options):
    require(found := shutil.which("promtool"), "promtool is not on PATH")
    done = subprocess.run([found, *arguments], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def scrape():
    """Of `ranktrace serve`, on a fault of the last hour and an older one."""
    faulty.send("traces.duckdb", faulty.searches(100, broken=4, service=SERVICE))
    faulty.send("traces.duckdb", faulty.searches(100, service="retired", minutes_ago=90))
    command = [sys.executable, "-m", "ranktrace_cli", "serve", "--port", "0", "--db", "traces.duckdb"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                eventually(lambda: "ranktrace_findings_searches 100\n" in client.get("/metrics").text, 120)
                yield lambda: client.get("/metrics").text
        finally:
            process.terminate()


def shares(exposition):
    return [line for line in exposition.splitlines() if line.startswith("ranktrace_finding_share")]


def test_a_recent_fault_is_a_gauge_until_it_is_accepted(scrape):
    labels = f'service="shop \\"a\\"\\\\b\\nc",pipeline="search",check="{faulty.CHECK}",operator="rerank"'
    assert shares(scrape()) == [f'ranktrace_finding_share{{{labels},severity="fault"}} 0.25']
    cli("diagnose", "--service", SERVICE, "--accept", f"{faulty.CHECK}:rerank", "--db", "traces.duckdb")
    eventually(lambda: not shares(scrape()), 240)


def test_prometheus_reads_the_metrics_and_the_rules_name_no_others(scrape):
    exposition = scrape()
    assert set(re.findall(r"ranktrace_\w+", RULES.read_text())) <= set(re.findall(r"# TYPE (\w+)", exposition))
    promtool("check", "metrics", input=exposition)


def test_the_rules_fire_when_they_should():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alerts.yaml"))


@pytest.mark.parametrize("window", ["0s", "an hour"])
def test_a_window_must_be_a_length_of_time(window):
    assert "--findings-window" in cli("serve", "--port", "0", "--findings-window", window, code=2).stderr
