"""Checks the C, C++ and CUDA sources against the layers of docs/architecture.md, and that no tag of
a struct, union, enum or class is defined twice. Usage: structure.py [ROOT]"""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

SUFFIXES = (".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".cuh")
NOT_SOURCE = ("build", "dist")


def layers(folders: Sequence[str], below: Sequence[str]) -> dict[str, list[str]]:
    """Each folder may include those before it, and all that is `below`."""
    return {folder: [*below, *folders[:index]] for index, folder in enumerate(folders)}


BASE = ["protocol/base"]
PROTOCOL = [*BASE, "protocol"]
BELOW_DAEMON = [*PROTOCOL, "kernels", "storage"]
DAEMON = [f"daemon/{name}" for name in "cache model plan tiering engine requests server".split()]

# Every folder that has source, with the folders and single headers that it may include besides its
# own. A folder does not stand for those within it. Tests may include anything.
MAY_INCLUDE = {
    **layers(PROTOCOL, []),
    "kernels": BASE,
    "kernels/cpu": [*BASE, "kernels"],
    "kernels/cuda": [*BASE, "kernels"],
    **layers(["storage/io", "storage/sst", "storage/rocksdb", "storage"], BASE),
    **layers(DAEMON, BELOW_DAEMON),
    "daemon/config": [*BELOW_DAEMON, "daemon/engine/engine.h"],
    "daemon/metrics": [*BELOW_DAEMON, "daemon/engine/report.h", "daemon/config"],
    "daemon": [*BELOW_DAEMON, *DAEMON, "daemon/config", "daemon/metrics"],
    **layers(["client", "client/lib", "client/files", "client/embctl"], PROTOCOL),
    "client/examples/demo": ["client"],
}
MAY_INCLUDE["daemon/server"].append("daemon/config")

# What a folder must not include even by way of other headers, and the exceptions.
MUST_NOT_REACH = {
    "daemon/plan": ["daemon/cache/*"],
    "daemon/tiering": ["uv.h", "uv/*", "protocol/messages.h"],
}
MAY_REACH = {"daemon/plan": ["daemon/cache/hash.h"]}

ROCKSDB_FOLDER = "storage/rocksdb"

COMMENT = r"/\*.*?\*/|//[^\n]*"
LITERAL = r"""R"\(.*?\)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
COMMENT_OR_LITERAL = re.compile(f"{COMMENT}|{LITERAL}", re.DOTALL)
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
TAG_DEFINITION = re.compile(
    r"""\b(?:struct|union|enum|class)\s+
        (?:(?:__attribute__|alignas|__align__)\s*\([^{};]*\)\s*)?
        (\w+)\s*(?:final\s*)?
        (?::[^:;{()][^;{()]*)?  # base classes, or an enum's type
        \{""",
    re.VERBOSE,
)


def read_sources(root: Path) -> dict[str, str]:
    tops = [top for top in root.iterdir() if top.name[0] != "." and top.name not in NOT_SOURCE]
    paths = [path for top in tops for path in (top, *top.rglob("*")) if path.suffix in SUFFIXES]
    return {path.relative_to(root).as_posix(): path.read_text() for path in sorted(paths)}


def blanked(text: str, *, literals: bool) -> str:
    """The text without its comments, and perhaps its literals. Line numbers stay."""

    def blank(match: re.Match[str]) -> str:
        keep = not literals and not match[0].startswith("/")
        return match[0] if keep else " " + "\n" * match[0].count("\n")

    return COMMENT_OR_LITERAL.sub(blank, text)


def line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def includes_of(path: str, sources: Mapping[str, str]) -> dict[str, int]:
    """Each header that the file includes, with the line. Ours are named from the root."""
    found = {}
    for match in INCLUDE.finditer(blanked(sources[path], literals=False)):
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[1]))
        is_beside = beside in sources and '"' in match[0]
        found[beside if is_beside else posixpath.normpath(match[1])] = line_of(match)
    return found


def reached_from(header: str, includes: Mapping[str, Mapping[str, int]]) -> list[str]:
    reached = [header]
    for known in reached:
        reached += [other for other in includes.get(known, ()) if other not in reached]
    return reached


def include_fault(
    folder: str, header: str, includes: Mapping[str, Mapping[str, int]]
) -> str | None:
    allowed = [folder, *MAY_INCLUDE[folder]]
    if header in includes and header not in allowed and posixpath.dirname(header) not in allowed:
        return f"{folder}/ may not include {header}"
    if header.startswith("rocksdb/") and folder != ROCKSDB_FOLDER:
        return f"only {ROCKSDB_FOLDER}/ may include {header}"
    for reached in reached_from(header, includes) if folder in MUST_NOT_REACH else ():
        banned = any(fnmatchcase(reached, pattern) for pattern in MUST_NOT_REACH[folder])
        if banned and reached not in MAY_REACH.get(folder, ()):
            way = "" if reached == header else f", which {header} brings in"
            return f"{folder}/ may not include {reached}{way}"
    return None


def layer_faults(sources: Mapping[str, str]) -> Iterator[str]:
    includes = {path: includes_of(path, sources) for path in sources}
    for path, headers in includes.items():
        folder = posixpath.dirname(path)
        if path.startswith("tests/"):
            continue
        if folder not in MAY_INCLUDE:
            yield f"{path}:1: {folder}/ is in no layer; add it to tests/structure.py"
            continue
        is_c = path.endswith((".c", ".h"))
        if path.startswith("storage/") and folder != ROCKSDB_FOLDER and not is_c:
            yield f"{path}:1: in storage/, only {ROCKSDB_FOLDER}/ may have C++"
        for header, line in headers.items():
            if fault := include_fault(folder, header, includes):
                yield f"{path}:{line}: {fault}"


def tag_faults(sources: Mapping[str, str]) -> Iterator[str]:
    places = defaultdict(list)
    for path, text in sources.items():
        for match in TAG_DEFINITION.finditer(blanked(text, literals=True)):
            places[match[1]].append(f"{path}:{line_of(match)}")
    for tag, (first, *others) in places.items():
        for place in others:
            yield f'{place}: the tag "{tag}" is also defined at {first}'


def faults(root: Path) -> list[str]:
    sources = read_sources(root)
    return [*layer_faults(sources), *tag_faults(sources)]


if __name__ == "__main__":
    found = faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1])
    sys.exit("\n".join(found) or 0)
