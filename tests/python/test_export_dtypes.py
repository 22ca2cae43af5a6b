"""Exports in 16, 8 and 4 bits, against torch."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import embcache
from harness.training import everything, train

ops = torch.ops.quantized
PACK = {
    "fp32": lambda weight: weight,
    "bf16": lambda weight: weight.bfloat16(),
    "fp16": lambda weight: weight.half(),
    "int8": ops.embedding_bag_byte_prepack,
    "int4": ops.embedding_bag_4bit_prepack,
}
UNPACK = {"int8": ops.embedding_bag_byte_unpack, "int4": ops.embedding_bag_4bit_unpack}
SERVE = {
    "int8": ops.embedding_bag_byte_rowwise_offsets,
    "int4": ops.embedding_bag_4bit_rowwise_offsets,
}


def exported(folder, table, name="weight"):
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    return torch.cat([load_file(folder / s["file"])[name] for s in shards if s["table"] == table])


def filled(client, name, weight, optimizer="sgd"):
    table = client.table(name, dim=weight.shape[1], optimizer=optimizer)
    table.write(np.arange(len(weight)), weight=weight.numpy())
    return table


def same_bytes(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def awkward_rows(dim):
    random = torch.Generator().manual_seed(dim)
    normal = torch.randn(300, dim, generator=random)
    sizes = 10 ** torch.linspace(-44, 4, 300)[:, None]
    choices = torch.randint(0, 4, (300, dim), generator=random)
    return torch.cat(
        [
            normal,
            normal * sizes,
            normal * sizes / 1e4 + normal[:, :1] * 100,  # narrower than the bias's rounding
            (normal[:, :1] * sizes).expand(-1, dim),  # constant
            torch.randint(0, 31, (300, dim), generator=random) / 2,  # ties
            torch.randint(0, 511, (300, dim), generator=random) / 2,
            torch.tensor([0.0, -0.0, 0.0, -0.0])[choices],
            torch.tensor([0.0, -0.0, 1.0, 2.0])[choices],
            torch.tensor([65504.0, -65504.0, 65519.0, 2.0**-25])[choices],
        ]
    )


@pytest.mark.parametrize("dtype", PACK)
def test_weights_have_torchs_bytes_and_import_as_torch_unpacks_them(
    daemon, client, tmp_path, dtype
):
    dims = [2, 6, 8, 30, 64, 130] + ([] if dtype == "int4" else [1, 7, 33])
    weights = {str(dim): awkward_rows(dim) for dim in dims} | {"wide": torch.randn(9, 4096)}
    for name, weight in weights.items():
        filled(client, name, weight)
    moved = client.export(tmp_path, dtype=dtype, state=False, shard_bytes=200_000)
    assert moved.bytes == sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    copy = daemon.connect("copy")
    assert copy.import_(tmp_path).rows == moved.rows
    for name, weight in weights.items():
        packed = PACK[dtype](weight)
        same_bytes(exported(tmp_path, name), packed)
        rows = copy.open_table(name).read(np.arange(len(weight)))["weight"]
        assert torch.equal(torch.from_numpy(rows), UNPACK.get(dtype, torch.Tensor.float)(packed))


def test_every_half_and_every_tie_between_two_rounds_as_in_torch(client, tmp_path):
    halves = torch.arange(0x7BFF).short().view(torch.float16).float()
    middles = (halves[:-1] + halves[1:]) / 2
    near = [middles.nextafter(torch.tensor(side)) for side in (0.0, 1e9)]
    weight = torch.stack([halves[1:], middles, *near], 1)
    weight = torch.cat([weight, -weight], 1)
    filled(client, "t", weight)
    for dtype in ("fp16", "bf16"):
        client.export(tmp_path / dtype, dtype=dtype)
        same_bytes(exported(tmp_path / dtype, "t"), PACK[dtype](weight))


@pytest.mark.parametrize(("dtype", "levels"), [("int8", 255), ("int4", 15)])
def test_torchs_quantized_operators_serve_an_export(client, tmp_path, dtype, levels):
    table = filled(client, "t", torch.rand(500, 32))
    client.export(tmp_path, dtype=dtype, state=False)
    keys, offsets = torch.randint(0, 500, (300,)), torch.arange(0, 301, 3)
    served = SERVE[dtype](exported(tmp_path, "t"), keys, offsets, include_last_offset=True)
    exact = torch.from_numpy(table.read(keys.numpy())["weight"]).view(100, 3, 32).sum(1)
    assert 0 < (served - exact).abs().max() <= 3 * 0.51 / levels


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantized_delta_brings_a_copy_up_to_date(daemon, client, tmp_path, dtype):
    table, copy = filled(client, "t", torch.randn(50, 8)), daemon.connect("copy")
    client.export(tmp_path / "all", dtype=dtype, state=False)
    train(client, table, [3, 50])
    table.delete([49])
    client.export(tmp_path / "delta", after=tmp_path / "all", dtype=dtype, state=False)
    assert exported(tmp_path / "delta", "t", "keys").tolist() == [3, 50]
    for name in ("all", "delta"):
        copy.import_(tmp_path / name)
    keys = [*range(49), 50]
    expected = UNPACK[dtype](PACK[dtype](torch.from_numpy(table.read(keys)["weight"])))
    assert len(copy.open_table("t")) == len(keys)
    np.testing.assert_array_equal(copy.open_table("t").read(keys)["weight"], expected)


def test_state_stays_in_fp32_but_the_export_is_no_backup(daemon, client, tmp_path):
    table = client.table("t", dim=3, optimizer="adam")
    train(client, table, [1, 2])
    client.export(tmp_path, dtype="bf16")
    assert not json.loads((tmp_path / "manifest.json").read_text())["whole"]
    copy = daemon.connect("copy")
    copy.import_(tmp_path)
    rows = table.read([1, 2], stamps=True)
    rows["weight"] = torch.from_numpy(rows["weight"]).bfloat16().float().numpy()
    np.testing.assert_equal(copy.open_table("t").read([1, 2], stamps=True), rows)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_shard_of_many_blocks_closes_up_when_rows_are_left_out(client, tmp_path, dtype):
    weight = torch.randn(700_001, 3)
    table = filled(client, "t", weight)
    table.advance(1)
    table.write(np.arange(9, len(weight)), weight=weight[9:].numpy())
    for first, since in ((0, 0), (9, 1)):
        client.export(tmp_path / str(since), dtype=dtype, state=False, since=since)
        same_bytes(exported(tmp_path / str(since), "t"), PACK[dtype](weight[first:]))
        same_bytes(exported(tmp_path / str(since), "t", "keys"), torch.arange(first, len(weight)))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([1, 2], {"dtype": "fp8"}, 'fp32, bf16, fp16, int8 or int4, not "fp8"'),
        ([1, 2], {"dtype": torch.float16}, "dtype must be"),
        ([1, 2], {"dtype": "int8", "state": True}, "state=False"),
        ([1, 2], {"dtype": "int4", "state": True}, "state=False"),
        ([1, 2, 3], {"dtype": "int4"}, 'even dim, and table "t" has dim 3'),
        ([1, -65520], {"dtype": "fp16"}, 'key 1 of table "t" has a weight too large for fp16'),
        ([1, 3.4e38], {"dtype": "bf16"}, "too large for bf16"),
        ([-3e38, 3e38], {"dtype": "int8"}, "too large for int8"),
        ([-70000, 0], {"dtype": "int4"}, "too large for int4"),
        ([0, 1e6], {"dtype": "int4"}, "too large for int4"),
    ],
)
def test_what_a_dtype_cannot_hold_is_refused_and_leaves_nothing(
    client, tmp_path, row, options, message
):
    filled(client, "sound", torch.ones(2, 2))
    filled(client, "t", torch.tensor([[0.0] * len(row), row]))
    with pytest.raises(embcache.Error, match=message):
        client.export(tmp_path / "out", **{"state": False} | options)
    assert not list(tmp_path.iterdir()) and client.alive


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_damage_anywhere_in_a_packed_shard_changes_nothing(daemon, client, tmp_path, dtype):
    filled(client, "t", torch.randn(2, 4))
    client.export(tmp_path, dtype=dtype, state=False)
    (shard,) = tmp_path.glob("t-*.safetensors")
    sound, copy = shard.read_bytes(), daemon.connect("copy")
    damaged = [
        sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(4096, len(sound))
    ]
    damaged += [sound.replace(dtype.encode(), other, 1) for other in (b"bf16", b"int2")]
    for content in damaged:
        shard.write_bytes(content)
        with pytest.raises(embcache.Error, match=shard.name):
            copy.import_(tmp_path)
    assert everything(copy) == {"step count": 0}
