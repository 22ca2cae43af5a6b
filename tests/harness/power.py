"""A simulated power loss: of a folder's tree, only what was synced is sure to stay.

tests/faults/power.c records the daemon's syncs in the journal.
"""

import shutil
from pathlib import Path


def identity(path):
    return f"{'d' if path.is_dir() else 'f'}{path.stat().st_ino}"


class Power:
    def __init__(self, folder):
        self.root = Path(folder) / "disk"
        self.journal = Path(folder) / "journal"
        self.root.mkdir()
        self.env = {"EMBC_FAULT_POWER": self.journal}
        self._settle()

    def _settle(self):
        """Counts all that is there now as synced."""
        shutil.rmtree(self.journal, ignore_errors=True)
        self.journal.mkdir()
        for path in [self.root, *self.root.rglob("*")]:
            record = self.journal / identity(path)
            if path.is_dir():
                record.write_text("".join(f"{identity(p)} {p.name}\n" for p in path.iterdir()))
            else:
                shutil.copyfile(path, record)
                (self.journal / f"pin{path.stat().st_ino}").hardlink_to(path)

    def cut(self, survives=lambda change, name: False):
        """The daemon must be dead. `survives` is asked about each name that was "added",
        "replaced", "removed" or "written" to since it was synced."""
        live = {identity(path): path for path in [self.root, *self.root.rglob("*")]}
        rebuilt = self.root.with_name("rebuilt")
        self._rebuild(identity(self.root), rebuilt, live, survives)
        shutil.rmtree(self.root)
        rebuilt.rename(self.root)
        self._settle()

    def _rebuild(self, inode, target, live, survives):
        record, source = self.journal / inode, live.get(inode)
        synced = record.read_bytes() if record.exists() else b""
        if inode.startswith("f"):
            written = source and survives("written", target.name)
            target.write_bytes(source.read_bytes() if written else synced)
            return
        target.mkdir()
        before = dict(reversed(line.split(" ", 1)) for line in synced.decode().splitlines())
        after = {path.name: identity(path) for path in source.iterdir()} if source else before
        for name in sorted(before | after):
            old, new = before.get(name), after.get(name)
            change = "added" if not old else "replaced" if new else "removed"
            if chosen := new if old != new and survives(change, name) else old:
                self._rebuild(chosen, target / name, live, survives)
