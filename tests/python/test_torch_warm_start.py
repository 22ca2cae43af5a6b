"""warm_start() from plain torch's checkpoints. test_torch_sharder.py has TorchRec's."""

import copy
import resource

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import embcache
from embcache.torch import Embedding, convert, warm_start
from harness.ranks import FULL, run_ranks
from harness.twins import DIM, ROWS, Trainer, assert_close, assert_same, declare, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def one_file(t, folder):
    torch.save({"model": t.model.state_dict(), "sparse": t.sparse.state_dict()}, folder / "all")
    return [folder / "all"]


def two_files(t, folder):
    torch.save(t.model.state_dict(), folder / "model")
    torch.save(t.sparse.state_dict(), folder / "sparse")
    return [folder / "model", folder / "sparse"]


def distributed(t, folder):
    checkpoint.save(dict(zip("mo", get_state_dict(t.model, t.sparse))), checkpoint_id=folder)
    return [folder]


@pytest.mark.parametrize("save", [one_file, two_files, distributed])
@pytest.mark.parametrize("kind", ["adagrad", "sparse_adam"])
def test_warm_started_job_follows_the_one_that_went_on(client, tmp_path, kind, save):
    theirs = Trainer.plain(declare(client, "start", kind))
    theirs.train(range(5))
    ours = Trainer.cached(declare(client, optimizer=kind, ttl_steps=4))
    warm_start(ours.model, *save(theirs, tmp_path))
    ours.model.head.load_state_dict(theirs.model.head.state_dict())
    ours.dense.load_state_dict(copy.deepcopy(theirs.dense.state_dict()))
    assert (client.step_count, ours.model.bag.table.step) == (5, 5)
    assert_close(ours.train(range(5, 8)), theirs.train(range(5, 8)))
    assert_close(ours.weights(), theirs.weights())


def test_what_is_ambiguous_or_does_not_fit_is_named_and_changes_nothing(client, tmp_path):
    def twins():
        return nn.ModuleDict({name: nn.Embedding(ROWS, DIM) for name in "ab"})

    theirs = twins()
    theirs.a.weight.data = torch.randn(DIM, ROWS).bfloat16().t()
    optimizer = torch.optim.Adagrad([theirs.b.weight, theirs.a.weight])
    optimizer.state[theirs.b.weight]["sum"].fill_(2.0)
    torch.save({**theirs.state_dict(), **optimizer.state_dict()}, path := tmp_path / "saved")
    (cut := tmp_path / "cut").write_bytes(path.read_bytes()[:-200])
    with torch.device("meta"):
        ours = convert(twins(), client)
    states = {"a": "state.1", "b": "state.0"}
    other = {"a": Embedding(declare(client, "adam", "adam")), "c": Embedding(declare(client))}
    refused = {
        r"\['state.0', 'state.1'\] optimizer state": lambda: warm_start(ours, path),
        "nothing for c.weight": lambda: warm_start(nn.ModuleDict(other), path, state=False),
        "keeps .'exp_avg'": lambda: warm_start(
            nn.ModuleDict(other), path, states={"adam": "state.0"}
        ),
        "needs a weight of shape": lambda: warm_start(
            nn.ModuleDict({"a": Embedding(declare(client, "thin", dim=1))}), path, state=False
        ),
        "no tables .'z'": lambda: warm_start(ours, path, weights={"z": "a.weight"}),
        "cut is neither": lambda: warm_start(ours, cut),
        "no checkpoint at": lambda: warm_start(ours, tmp_path / "absent"),
    }
    for message, call in refused.items():
        with pytest.raises(embcache.Error, match=message):
            call()
    assert not any(table.rows for table in client.tables())

    assert "state.0.sum" in warm_start(ours, path, states=states)
    assert_same(rows_of(ours.a.table), theirs.a.weight.detach().float().contiguous())
    assert_same(rows_of(ours.b.table, array="sum"), torch.full((ROWS, DIM), 2.0))
    ours.b.table.advance(1)
    with pytest.raises(embcache.ConflictError, match='"b" has been trained to step 1'):
        warm_start(ours, path, states=states)


def test_one_entry_is_not_taken_for_two_tables(client, tmp_path):
    def towers(*names):
        return nn.ModuleDict({n: nn.ModuleDict({"emb": nn.Embedding(20, 4)}) for n in names})

    torch.save(towers("user").state_dict(), tmp_path / "old.pt")
    model = convert(towers("user", "item"), client, "sgd")
    with pytest.raises(embcache.NotFoundError, match='table "user.emb" or to "item.emb"'):
        warm_start(model, tmp_path / "old.pt")
    assert warm_start(model.user, tmp_path / "old.pt") == ["user.emb.weight"]


def memory_to_warm_start(socket, path):
    model = nn.Sequential(Embedding(declare(embcache.connect(socket), "big", "sgd", dim=1024)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    warm_start(model, path)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


@pytest.mark.skipif(not FULL, reason="`make test-jobs` runs it")
def test_memory_does_not_grow_with_the_checkpoint(daemon, client, tmp_path):
    weight = torch.arange(65536.0).unsqueeze(1).repeat(1, 1024)
    checkpoint.save({"0.weight": weight}, checkpoint_id=tmp_path)
    (grown,) = run_ranks(1, memory_to_warm_start, daemon.socket, tmp_path)
    assert grown < weight.nbytes / 2
    keys = [0, 2047, 2048, 65535]
    assert_same(torch.tensor(client.open_table("big").read(keys)["weight"]), weight[keys])
    client.drop_model()
