"""Acting as other users, which takes root. The ids need no accounts."""

import contextlib
import os

import pytest

SERVICE, OWNER, STRANGER, TRAINERS = range(61001, 61005)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@contextlib.contextmanager
def acting_as(uid, groups=()):
    """A connection made inside keeps this identity. Import nothing inside."""
    own_gid, own_groups = os.getegid(), os.getgroups()
    try:
        os.setgroups(groups)
        os.setegid(uid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


def run_as(uid, groups=()):
    """A command's prefix. The program is opened first, as the user may not reach its folder."""
    members = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    switch = f"setpriv --reuid={uid} --regid={uid} {members}"
    return ["sh", "-c", f'exec 9<"$0"; exec {switch} /proc/self/fd/9 "$@"']


def give_to(uid, daemon, groups=()):
    """Has a Daemon that is not started yet run as this user."""
    daemon.prefix += run_as(uid, groups)
    daemon.folder.chmod(0o755)
    for path in (daemon.folder, daemon.config_path):
        os.chown(path, uid, uid)
    return daemon
