"""The Prometheus endpoint and the example rules, held to the real Prometheus and promtool."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

import embcache
from harness.builds import ROOT
from harness.daemon import PATIENCE_S, StartFailed, wait_until
from harness.training import counting_table, push_out, train

RULES = ROOT / "configs/alerts.yml"
SETTINGS = {"metrics.listen": "127.0.0.1:0", "cache.size": "1MiB", "cache.host_size": "1MiB"}
NAMES = ["users", 'a"b\\', 'x"} 1\nembcache_forged{a="', "</b>\x1b[2J\r\t", "用户 👩‍🎨", "{{ . }}"]


def port_of(daemon):
    return int(daemon.wait_for_log(r"metrics at http://127\.0\.0\.1:(\d+)/metrics")[1])


def fetch(port, path="/metrics", method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE_S)) as server:
        server.request(method, path)
        response = server.getresponse()
        return response.status, response.read().decode()


def scrape(daemon):
    lines = fetch(port_of(daemon))[1].split("\n")
    samples = (line.rsplit(" ", 1) for line in lines if line.startswith("embcache_"))
    return {name.removeprefix("embcache_"): float(value) for name, value in samples}


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed, and conda-forge's Prometheus has none")
    run = subprocess.run(["promtool", *arguments], input=text, capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()


@pytest.fixture
def busy(make_daemon):
    """A daemon whose table number i has i + 1 rows, and which has used every tier."""
    daemon = make_daemon(SETTINGS)
    client = daemon.connect("ranker")
    for _ in range(2):
        push_out(client, 4)
        for number, name in enumerate(NAMES):
            train(client, counting_table(client, name), np.arange(number + 1))
        client.commit()
    return daemon


def test_promtool_accepts_the_metrics_and_the_manual_and_the_rules_name_them(busy):
    status, text = fetch(port_of(busy))
    assert status == 200
    promtool("check", "metrics", text=text.encode())
    promtool("check", "rules", "--lint-fatal", RULES)
    families = set(re.findall(r"^# TYPE embcache_(\w+)", text, re.MULTILINE))
    assert set(re.findall(r"embcache_(\w+)", RULES.read_text())) <= families
    manual = (ROOT / "docs/operations.md").read_text()
    stats = {*busy.connect("ranker").stats(), *busy.connect("").stats()}
    assert [name for name in families | stats if f"`{name}`" not in manual] == []


@pytest.fixture
def query(busy, tmp_path):
    """Asks a real Prometheus that scrapes the busy daemon."""
    job = {"job_name": "embcached", "static_configs": [{"targets": [f"127.0.0.1:{port_of(busy)}"]}]}
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": intervals, "rule_files": [str(RULES)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(
            [*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path, stderr=log
        )

    def ask(expression):
        time.sleep(0.05)
        answer = fetch(port, "/api/v1/query?" + urlencode({"query": expression}))[1]
        return json.loads(answer)["data"]["result"]

    try:
        wait_until(lambda: "ready to receive" in (tmp_path / "log").read_text(), "Prometheus")
        yield ask
    finally:
        server.kill()
        server.wait()


def test_a_real_prometheus_scrapes_the_daemon_and_names_stay_text(query):
    tables = wait_until(lambda: query('embcache_table_rows{table!="filler"}'), "a scrape")
    rows = {series["metric"]["table"]: int(series["value"][1]) for series in tables}
    assert rows == {name: number + 1 for number, name in enumerate(NAMES)}
    assert query("embcache_forged") == []
    (median,) = query(
        'histogram_quantile(0.5, embcache_stage_duration_seconds_bucket{stage="update"})'
    )
    assert 0 < float(median["value"][1]) < PATIENCE_S
    wait_until(lambda: query('embcache:cache_hit_ratio:rate5m{tier="device"}'), "the rules")


def test_every_query_of_the_dashboard_has_numbers_while_a_job_trains(busy, query):
    dashboard = json.loads((ROOT / "configs/dashboard.json").read_text())
    client = busy.connect("ranker")

    def has_numbers(expression):
        train(client, counting_table(client, "users"), np.arange(100))
        return any(np.isfinite(float(series["value"][1])) for series in query(expression))

    values = {"$__rate_interval": "1m"}
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        (series,) = wait_until(lambda metric=metric: query(metric), metric)
        values["$" + variable["name"]] = series["metric"][label]
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(expressions) > 20
    for expression in expressions:
        filled = re.sub(r"\$\w+", lambda name: values[name[0]], expression)
        wait_until(lambda filled=filled: has_numbers(filled), filled, 30)


def test_the_metrics_count_what_happened(busy):
    client = busy.connect("ranker")
    push_out(client, 1)
    for _ in range(2):
        train(client, counting_table(client, "users"), [0, 0, 0])
    began = time.time()
    client.commit()
    metrics, stats = scrape(busy), client.stats()
    users = '{model="ranker",table="users",tier="device"}'
    events = [metrics[f"table_{name}_total{users}"] for name in ("hits", "misses", "evictions")]
    assert events == [1, 3, 2]
    assert metrics[f"table_cache_bytes{users}"] == 256
    for metric, stat in (("cache_bytes", "model_cache_bytes"), ("hits_total", "hits")):
        assert metrics[f'model_{metric}{{model="ranker",tier="device"}}'] == stats[stat]
    for name in ("hits", "misses", "evictions"):
        for tier, prefix in (("device", ""), ("host", "host_")):
            assert metrics[f'cache_{name}_total{{tier="{tier}"}}'] == stats[prefix + name]
    assert metrics['cache_size_bytes{tier="host"}'] == 1 << 20
    assert metrics['model_rows_read_total{model="ranker"}'] == stats["rows_read"] > 0
    assert min(metrics["disk_read_bytes_total"], metrics["disk_written_bytes_total"]) > 1 << 20
    assert 0 < metrics['model_last_commit_age_seconds{model="ranker"}'] <= time.time() - began
    assert metrics['model_uncommitted{model="ranker"}'] == 0
    assert metrics['model_committed_step{model="ranker"}'] == client.step_count
    for stage in ("plan", "find", "fill", "lookup", "update", "commit"):
        count = metrics[f'stage_duration_seconds_count{{stage="{stage}"}}']
        assert metrics[f'stage_duration_seconds_bucket{{stage="{stage}",le="+Inf"}}'] == count > 0


def test_a_disk_that_holds_training_up_shows_as_back_pressure(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    daemon = make_daemon(SETTINGS, variant="check", env={"EMBC_FAULT_STALL": f"write:{stall}"})
    client = daemon.connect()
    assert scrape(daemon)["back_pressure_seconds_total"] == 0
    stall.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            training = pool.submit(push_out, client, 6)
            wait_until(lambda: scrape(daemon)["back_pressure_seconds_total"], "back pressure", 30)
        finally:
            stall.unlink()
    training.result()


@pytest.mark.parametrize(
    ("alert", "bad", "good"),
    [
        ("Down", {'up{job="embcached"}': "0x60"}, "1x60"),
        ("StorageFailing", {"embcache_storage_failing": "1x60"}, "0x60"),
        ("CommitFailed", {"embcache_model_failed_commits_total": "0+1x60"}, "3x60"),
        (
            "CommitOverdue",
            {
                "embcache_model_last_commit_age_seconds": "0+60x60",
                "embcache_model_uncommitted": "1x60",
            },
            "0x55 1x5",
        ),
        ("BackPressure", {"embcache_back_pressure_seconds_total": "0+30x60"}, "0+1x60"),
        (
            "HitRateLow",
            {
                'embcache_cache_hits_total{tier="device"}': "0+1x60",
                'embcache_cache_misses_total{tier="device"}': "0+9x60",
                'embcache_cache_evictions_total{tier="device"}': "0+9x60",
            },
            "0x60",
        ),
        (
            "RequestMemoryShort",
            {
                "embcache_request_memory_limit_bytes": "100x60",
                "embcache_request_memory_bytes": "95x60",
            },
            "50x60",
        ),
    ],
)
def test_an_alert_fires_on_its_fault_and_not_without_it(tmp_path, alert, bad, good):
    """Each series has a value a minute for an hour. `good` replaces the last one."""

    def case(series, alerts):
        expression = f'count(ALERTS{{alertname="Embcached{alert}",alertstate="firing"}})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": expression, "eval_time": "1h", "exp_samples": alerts}],
        }

    cases = [case(bad, [{"labels": "{}", "value": 1}]), case(bad | {list(bad)[-1]: good}, [])]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    promtool("test", "rules", tmp_path / "test.yml")


def probes(port):
    return [fetch(port, path)[0] for path in ("/healthz", "/readyz")]


def test_the_probes_fail_while_work_is_stuck(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    env = {"EMBC_FAULT_STALL": f"sync:{stall}", "WATCHDOG_USEC": 200_000}  # less patience
    daemon = make_daemon(SETTINGS, variant="check", env=env)
    port, client = port_of(daemon), daemon.connect()
    train(client, counting_table(client), [1])
    wait_until(lambda: fetch(port, "/healthz") == (200, "ok\n"), "health")
    stall.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(client.commit)
            wait_until(lambda: probes(port) == [503, 503], "the probes to fail")
        finally:
            stall.unlink()
    wait_until(lambda: probes(port) == [200, 200], "the probes to pass")


def test_a_full_disk_fails_readiness_alone_as_a_restart_would_lose_steps(make_daemon, tmp_path):
    full = tmp_path / "full"
    daemon = make_daemon(SETTINGS, variant="check", env={"EMBC_FAULT_WHILE": f"write:{full}"})
    port, client = port_of(daemon), daemon.connect()
    full.touch()
    try:
        with pytest.raises(embcache.StorageError):
            push_out(client, 8)
        assert probes(port) == [200, 503]
    finally:
        full.unlink()
    wait_until(lambda: probes(port) == [200, 200], "the disk to recover")


def test_the_endpoint_is_off_by_default(make_daemon):
    def tcp_sockets(daemon):
        process = Path(f"/proc/{daemon.pid}")
        held = "".join(os.path.realpath(link) for link in (process / "fd").iterdir())
        tables = [path.read_text().splitlines()[1:] for path in (process / "net").glob("tcp*")]
        return sum(f"socket:[{line.split()[9]}]" in held for table in tables for line in table)

    assert [tcp_sockets(make_daemon(settings)) for settings in (None, SETTINGS)] == [0, 1]


def test_a_port_in_use_stops_the_start_with_its_cause(make_daemon):
    taken = port_of(make_daemon(SETTINGS))
    with pytest.raises(StartFailed, match=f"metrics.listen.*{taken}: Address already in use"):
        make_daemon({"metrics.listen": taken}, variant="asan")


def test_bad_and_idle_scrapers_keep_neither_trainers_nor_later_scrapes_out(make_daemon):
    daemon = make_daemon(SETTINGS, variant="asan")
    port, client = port_of(daemon), daemon.connect()
    assert [fetch(port, "/")[0], fetch(port, method="POST")[0]] == [404, 405]
    assert fetch(port, method="HEAD") == (200, "")
    with contextlib.ExitStack() as stack:
        for start in [b"", b"GET /metr", b"\0\xff\r\n\r\n", b"GET /metrics HTTP/1.0\r\n\r\n"] * 20:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(start)
        train(client, counting_table(client), [1])
    assert scrape(daemon)['model_step{model="default"}'] == 1
