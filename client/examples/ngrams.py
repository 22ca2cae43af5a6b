"""Fine-tunes a hashed n-gram table beside a small frozen language model.

The table is imported from a sharded fp8 checkpoint, forked, trained with lookahead, and saved as a
delta. The checkpoint, the model and the text are all made up, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

import embcache
from embcache.torch import Embedding, Optimizer, Prefetcher

VOCABULARY = 1024
ORDERS = (2, 2, 3, 3)  # the length of the n-gram that each head hashes
SHARDS = 16
SCALE = 2.0**-12  # of the checkpoint's fp8 values
ACCUMULATOR = 1e-6

Batch = tuple[torch.Tensor, torch.Tensor]  # tokens, and their keys


class NgramModel(nn.Module):
    """Adds the rows of the n-grams that end at each token to that token's embedding."""

    def __init__(self, ngrams: nn.Module, dim: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = LlamaConfig.from_dict(
            {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.1, **shape}
        )
        self.language = LlamaForCausalLM(config)
        self.projection = nn.Linear(len(ORDERS) * dim, config.hidden_size, bias=False)
        self.requires_grad_(False)
        self.ngrams = ngrams

    def forward(self, tokens: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        memory = self.projection(self.ngrams(keys).flatten(-2))
        embeddings = self.language.model.embed_tokens(tokens) + memory
        loss: torch.Tensor = self.language(inputs_embeds=embeddings, labels=tokens).loss
        return loss


def hash_ngrams(tokens: torch.Tensor, rows: int) -> torch.Tensor:
    """A key for each token and head. Each head has its own range of rows."""
    keys, size = [], rows // len(ORDERS)
    for head, order in enumerate(ORDERS):
        padded = nn.functional.pad(tokens + 1, (order - 1, 0))
        hashed = torch.full_like(tokens, head)
        for column in padded.unfold(1, order, 1).unbind(2):
            hashed = (hashed + column) * (1_000_003 + 2 * head) % (2**31 - 1)
        keys.append(head * size + hashed % size)
    return torch.stack(keys, -1)


def make_batches(options: argparse.Namespace) -> Iterator[Batch]:
    """Text in which a token mostly follows from the two before it. The keys need no model, which is
    what lets them be announced far ahead."""
    random = np.random.default_rng(0)
    follower = (random.zipf(1.2, (VOCABULARY, VOCABULARY)) - 1) % VOCABULARY
    for _ in range(options.steps):
        text = (random.zipf(1.2, (options.batch, options.length)) - 1) % VOCABULARY
        follows = random.random(text.shape) < 0.7
        for at in range(2, options.length):
            expected = follower[text[:, at - 2], text[:, at - 1]]
            text[:, at] = np.where(follows[:, at], expected, text[:, at])
        tokens = torch.from_numpy(text)
        yield tokens, hash_ngrams(tokens, options.rows)


def make_shards(options: argparse.Namespace) -> Iterator[torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    for shard in range(SHARDS):
        rows = (options.rows + shard) // SHARDS
        yield (torch.randn(rows, options.dim, generator=random) * 64).to(torch.float8_e4m3fn)


def write_checkpoint(options: argparse.Namespace, folder: Path) -> None:
    """As large models are published: a file for each shard, one scale for all, and an index."""
    places: dict[str, str] = {}
    for number, shard in enumerate(tqdm(make_shards(options), "making shards", SHARDS)):
        tensors = {f"ngram.shard_{number}.weight": shard}
        if number == 0:
            tensors["ngram.weight_scale"] = torch.tensor([SCALE], dtype=torch.bfloat16)
        file = f"model-{number + 1:05}-of-{SHARDS:05}.safetensors"
        save_file(tensors, folder / file)
        places |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def fit(
    options: argparse.Namespace, ngrams: nn.Module, optimizer: torch.optim.Optimizer
) -> list[float]:
    def announce(batch: Batch) -> None:
        if isinstance(ngrams, Embedding):
            ngrams.prefetch(batch[1])

    model, losses = NgramModel(ngrams, options.dim), []
    loader = Prefetcher(make_batches(options), announce, options.lookahead)
    for batch in (bar := tqdm(iter(loader), "training", options.steps, unit="step")):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    print(f"{len(losses)} steps took the loss from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses


def train_plain(options: argparse.Namespace) -> None:
    weight = torch.cat([shard.float() * SCALE for shard in make_shards(options)])
    ngrams = nn.Embedding(options.rows, options.dim, sparse=True, _weight=weight)
    optimizer = torch.optim.Adagrad(
        ngrams.parameters(), lr=options.lr, initial_accumulator_value=ACCUMULATOR
    )
    losses = fit(options, ngrams, optimizer)
    if options.record:
        rows = {"weight": weight.detach(), "sum": optimizer.state[ngrams.weight]["sum"]}
        np.savez(options.record, losses=losses, weight=rows["weight"], sum=rows["sum"])


def import_base(options: argparse.Namespace, base: embcache.Client) -> None:
    table = base.table(
        "ngrams", dim=options.dim, optimizer="adagrad", initial_accumulator=ACCUMULATOR
    )
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(options, Path(folder))
        start = time.perf_counter()
        with tqdm(desc="importing", total=options.rows, unit="row", unit_scale=True) as bar:
            moved = base.import_(
                folder,
                table=table,
                tensor="ngram.shard_*.weight",
                progress=lambda now: bar.update(now.rows - bar.n),
            )
    base.snapshot("pretrained")
    seconds = time.perf_counter() - start
    print(f"{moved.rows:,} rows imported from {len(moved.used)} tensors in {seconds:.1f} s")


def fine_tune(options: argparse.Namespace, tuned: embcache.Client, delta: Path) -> None:
    ngrams = Embedding(tuned.open_table("ngrams"))
    losses = fit(options, ngrams, Optimizer(ngrams, lr=options.lr))
    stats = tuned.stats()
    print(f"{stats['rows_read']} rows read from disk, {stats['rows_written']} written")
    moved = tuned.export(delta, after_snapshot="pretrained")
    print(f"the delta has {moved.rows:,} rows, in {moved.bytes / 1e6:.1f} MB")
    if options.record:
        rows = ngrams.table.read(np.arange(options.rows))
        np.savez(options.record, losses=losses, weight=rows["weight"], sum=rows["sum"])


def train(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        socket = options.socket
        if socket is None:
            table_bytes = options.rows * options.dim * 8  # weights and sums, in fp32
            size = options.cache or max(table_bytes // 100, 2**20)
            socket = stack.enter_context(embcache.launch(cache_size=size)).socket_path
        fork = f"{options.model}-tuned"
        for name in (options.model, fork):
            with embcache.connect(socket, model=name) as earlier:
                earlier.drop_model()
        base = stack.enter_context(embcache.connect(socket, model=options.model))
        import_base(options, base)
        base.fork(fork, snapshot="pretrained")
        delta = options.delta or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fine_tune(options, stack.enter_context(embcache.connect(socket, model=fork)), delta)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--plain", action="store_true", help="train plain torch instead, from the same start")
    option("--socket", help="a running daemon's socket (default: start a private daemon)")
    option("--model", default="example-ngrams", help="it and its fork, MODEL-tuned, are replaced")
    option("--cache", help="the private daemon's cache.size (default: a hundredth of the table)")
    option("--rows", type=int, default=1_000_000)
    option("--dim", type=int, default=16)
    option("--batch", type=int, default=8, help="sequences in a step")
    option("--length", type=int, default=64, help="tokens in a sequence")
    option("--steps", type=int, default=200)
    option("--lookahead", type=int, default=32, help="how many steps ahead keys are announced")
    option("--lr", type=float, default=0.1)
    option("--delta", type=Path, help="keep the delta, in this new folder")
    option("--record", type=Path, help="write every step's loss and the final rows to this .npz")
    options = parser.parse_args(arguments)
    if min(options.dim, options.batch, options.steps, options.lookahead) < 1:
        parser.error("--dim, --batch, --steps and --lookahead must be 1 or more")
    if options.rows < SHARDS or options.length < 2:
        parser.error(f"--rows must be {SHARDS} or more, and --length 2 or more")
    if options.delta and options.delta.exists():
        parser.error(f"{options.delta} exists, and --delta needs a new folder")
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    try:
        (train_plain if options.plain else train)(options)
    except embcache.Error as error:
        sys.exit(f"ngrams: {error}")


if __name__ == "__main__":
    main()
