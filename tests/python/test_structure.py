"""The check of layers and tags in `make lint`, on small trees with one fault planted in each."""

import subprocess
import sys

import pytest

import structure

SOUND = {
    "protocol/base/error.h": "struct error { int status; };",
    "protocol/messages.h": '#include "protocol/base/error.h"',
    "protocol/validate.h": '#include "protocol/messages.h"',
    "storage/io/ring.h": "",
    "storage/sst/entry.h": '#include "storage/io/ring.h"',
    "storage/rocksdb/database.cc": "#include <rocksdb/db.h>",
    "storage/storage.h": '#include "storage/sst/entry.h"',
    "daemon/cache/hash.h": "",
    "daemon/cache/cache.h": '#include "hash.h"',
    "daemon/model/table.h": '#include "daemon/cache/cache.h"',
    "daemon/plan/plan.h": '#include "daemon/cache/hash.h"\n// #include "daemon/engine/job.h"',
    "daemon/engine/engine.h": "#include <uv.h>",
    "daemon/engine/job.h": "struct error; struct error e = (struct error){0}; /* struct error { */",
    "daemon/config/config.h": '#include "daemon/engine/engine.h"\nchar *text = "struct error {";',
    "daemon/server/peer.h": '#include "daemon/config/config.h"',
    "daemon/main.c": '#include "daemon/server/peer.h"',
    "client/embcache.h": '#include "../protocol/base/error.h"',
    "tests/any/test.cc": '#include "daemon/engine/job.h"\n#include <rocksdb/db.h>',
    "build/copy.h": "struct error { int status; };",
}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("protocol/base/x.c", '#include "protocol/messages.h"', "not include protocol/messages.h"),
        ("kernels/cuda/x.cu", '#include "protocol/messages.h"', "not include protocol/messages.h"),
        ("client/lib/x.c", '#include "storage/storage.h"', "not include storage/storage.h"),
        ("daemon/x.c", '#include "client/embcache.h"', "not include client/embcache.h"),
        ("daemon/cache/x.c", '#include "daemon/model/table.h"', "not include daemon/model/"),
        ("daemon/cache/x.c", '#include "../model/table.h"', "not include daemon/model/"),
        ("daemon/cache/x.c", " # include <daemon/model/table.h>", "not include daemon/model/"),
        ("daemon/engine/x.c", '#include "daemon/config/config.h"', "not include daemon/config/"),
        ("daemon/config/x.c", '#include "daemon/engine/job.h"', "not include daemon/engine/job"),
        ("daemon/metrics/x.c", '#include "daemon/server/peer.h"', "not include daemon/server/"),
        ("daemon/plan/x.c", '#include "daemon/cache/cache.h"', "not include daemon/cache/cache"),
        ("daemon/plan/x.c", '#include "daemon/model/table.h"', "table.h brings in"),
        ("daemon/tiering/x.c", "#include <uv.h>", "not include uv.h"),
        ("daemon/tiering/x.c", '#include "protocol/messages.h"', "not include protocol/messages"),
        ("daemon/tiering/x.c", '#include "protocol/validate.h"', "validate.h brings in"),
        ("storage/io/x.c", '#include "storage/sst/entry.h"', "not include storage/sst/"),
        ("storage/rocksdb/x.cc", '#include "storage/storage.h"', "not include storage/storage.h"),
        ("storage/x.c", "#include <rocksdb/c.h>", "only storage/rocksdb/ may include"),
        ("storage/sst/x.cc", "", "only storage/rocksdb/ may have C++"),
        ("daemon/extra/x.c", "", "is in no layer"),
        ("tools/x.c", "", "is in no layer"),
        ("storage/x.c", "typedef struct error\n{ int a; } error;", '"error" is also defined'),
        ("storage/x.c", "struct __attribute__((packed)) error {};", '"error" is also defined'),
        ("tests/x.c", "enum error { NONE };", '"error" is also defined'),
        ("tests/x.cc", "class error final : public std::exception {};", '"error" is also defined'),
        ("tests/x.cuh", "template <class T> struct error {};", '"error" is also defined'),
    ],
)
def test_a_planted_fault_is_reported_at_its_place(tmp_path, path, text, message):
    (fault,) = structure.faults(tree(tmp_path, {**SOUND, path: text}))
    assert fault.startswith(f"{path}:1: ") and message in fault


def test_the_script_fails_only_on_a_fault(tmp_path):
    command = [sys.executable, structure.__file__, tree(tmp_path, SOUND)]
    assert subprocess.run(command).returncode == 0
    tree(tmp_path, {"storage/io/x.c": '/* Two\nlines. */\n#include "storage/storage.h"'})
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1 and run.stderr.startswith("storage/io/x.c:3: ")
