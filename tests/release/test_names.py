"""Every name that the release showed to its users still exists. Each tree is asked for its own."""

import re
import urllib.request

import pytest
import tomllib
from trees import RELEASE, TODAY, output


def stats(tree):
    with tree.daemon() as daemon:
        daemon.start()
        return {
            (model, name, type(value))
            for model in ("", "default")
            for name, value in daemon.connect(model).stats().items()
        }


def metrics(tree):
    """Each family with its type, and each series with the names of its labels."""
    with tree.daemon({"metrics.listen": "127.0.0.1:0", "cache.host_size": "1MiB"}) as daemon:
        tree.job(daemon.start(), ["train", 8], ["call", "commit"])
        url = daemon.wait_for_log(r"metrics at (http://127\.0\.0\.1:\d+/metrics)")[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            text = response.read().decode()
    series = re.findall(r"^(embcache_.*) \S+$", text, re.M)
    return {*re.findall(r"^# TYPE (.*)", text, re.M), *(re.sub(r'=".*?"', "", s) for s in series)}


def config_keys(tree):
    """Those that the daemon prints once it has read the release's own config file."""
    config = "--config", RELEASE.root / "configs/embcached.toml", "--set", "cache.device=cpu"
    sections = tomllib.loads(output(tree.built("embcached"), *config, "--check-config"))
    return {f"{section}.{key}" for section, keys in sections.items() for key in keys}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text))


def daemon_flags(tree):
    return flags_in(output(tree.built("embcached"), "--help"))


def embctl_flags(tree):
    embctl = tree.built("embctl")
    summary = output(embctl, "--help")
    commands = re.findall(r"^  ([a-z]+) ", summary, re.M)
    helps = {"": summary} | {name: output(embctl, name, "--help") for name in commands}
    return {f"{name} {flag}" for name, text in helps.items() for flag in ("", *flags_in(text))}


def functions(tree):
    return set(output("nm", "-Dj", "--defined-only", tree.built("libembcache.so")).split())


# The known name shows that the release's list was really read.
@pytest.mark.parametrize(
    ("names", "known"),
    [
        (stats, ("default", "evictions", int)),
        (metrics, "embcache_table_rows{model,table}"),
        (config_keys, "cache.host_size"),
        (daemon_flags, "--check-config"),
        (embctl_flags, "export --since"),
        (functions, "embc_connect"),
    ],
)
def test_none_is_gone(names, known):
    released = names(RELEASE)
    assert known in released
    assert released - names(TODAY) == set()
