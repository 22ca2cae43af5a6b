"""Keys for string ids."""

import numpy as np
import pytest

import embcache

# From the xxhash package, which binds the reference implementation.
GOLDEN = {
    "": 3244421341483603138,
    "alice": 5593767425381308080,
    "bob": 1442208253991303397,
    "é": -606849052844159821,
    "用户-42": -3003267530995315703,
    "a\0b": -3053320904733732015,
    "x" * 17: -8532247153275348463,
    "y" * 129: -1357050840007899287,
    "z" * 1000: -3658515784815222975,
}


def test_keys_never_change():
    keys = embcache.key_of(GOLDEN)
    assert keys.dtype == np.int64 and keys.tolist() == list(GOLDEN.values())
    assert [embcache.key_of(id.encode()) for id in GOLDEN] == list(GOLDEN.values())


def test_an_array_of_ids_keeps_its_shape():
    for dtype in (str, bytes, object):
        keys = embcache.key_of(np.array([["alice"], ["bob"]], dtype))
        assert keys.tolist() == [[GOLDEN["alice"]], [GOLDEN["bob"]]]
    assert embcache.key_of([]).shape == (0,)


@pytest.mark.parametrize("ids", [[1], [None], ["\ud800"], [["a"]], 5, np.arange(2)])
def test_what_is_no_string_is_refused(ids):
    with pytest.raises(embcache.InvalidError, match="id"):
        embcache.key_of(ids)
