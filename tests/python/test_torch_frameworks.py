"""Converted models under Lightning, Transformers' Trainer and Accelerate, against plain ones.

Each rank spends seconds importing a framework, so `make test` runs one of them in one process,
where an exception stands for the kill. `make test-jobs` runs all on 1 and 2 ranks, and kills them.
"""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import embcache
from embcache.torch import (
    Combined,
    Embedding,
    Optimizer,
    convert,
    dense_parameters,
    snapshot_on_save,
)
from harness.ranks import FULL, run_ranks
from harness.twins import DIM, FLOOR, ROWS, assert_close, assert_same, declare, plain_optimizer

LR, CLIP, STEPS, SAVE_EVERY, KILLED_AT = 0.1, 0.05, 12, 2, 7

pytestmark = pytest.mark.filterwarnings("ignore")


class Killed(Exception):
    pass


def examples(size):
    keys = torch.randint(ROWS, (SAVE_EVERY * 2 * 4 * size, 5), generator=torch.manual_seed(1))
    return [{"input_ids": own, "labels": own[0] % 2} for own in keys]


def cache(model, client):
    if client is not None:
        snapshot_on_save(convert(model, client, min_rows=ROWS, initial_accumulator=FLOOR))


def optimizer_for(model):
    dense = plain_optimizer("adagrad", dense_parameters(model), LR)
    cached = any(isinstance(module, Embedding) for module in model.modules())
    return Combined(dense, Optimizer(model, LR)) if cached else dense


def score(step):
    """Stands for a validation loss, and is best at step 4."""
    return float(abs(step - 4))


def weights(model, embedding):
    with torch.no_grad():
        others = [p for name, p in model.named_parameters() if not name.startswith(embedding)]
        rows = model.get_submodule(embedding)(torch.arange(ROWS))
        return [tensor.tolist() for tensor in (rows, *others)]


def under_lightning(client, folder, size, resume=False, kill=None, stop_early=False):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(ROWS, DIM), nn.Linear(DIM, 2)

        def configure_model(self):
            cache(self, client)

        def configure_optimizers(self):
            optimizer = optimizer_for(self)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

        def training_step(self, batch):
            if kill and self.global_step == KILLED_AT:
                kill()
            logits = self.head(self.words(batch["input_ids"]).mean(1))
            return nn.functional.cross_entropy(logits, batch["labels"])

        def on_train_epoch_end(self):
            self.log("score", score(self.global_step))

    torch.manual_seed(0)
    model = Model()
    saver = ModelCheckpoint(folder, monitor="score" if stop_early else None)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        plugins=[TorchElasticEnvironment()] if size > 1 else None,
        precision="bf16-mixed" if FULL else "32-true",
        max_epochs=STEPS // SAVE_EVERY,
        gradient_clip_val=CLIP,
        accumulate_grad_batches=2,
        callbacks=[saver, *[EarlyStopping("score", patience=2)] * stop_early],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = max(folder.glob("*.ckpt")) if resume else None
    trainer.fit(model, torch.utils.data.DataLoader(examples(size), batch_size=4), ckpt_path=last)
    if stop_early:
        assert trainer.global_step == 8
        model = Model.load_from_checkpoint(saver.best_model_path)
    return weights(model, "words")


def under_trainer(client, folder, size, resume=False, kill=None, stop_early=False):
    import transformers

    class Killer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if kill and state.global_step == KILLED_AT:
                kill()

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo" if size > 1 else None,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=CLIP,
        save_steps=SAVE_EVERY,
        eval_strategy="steps" if stop_early else "no",
        eval_steps=SAVE_EVERY,
        load_best_model_at_end=stop_early,
        metric_for_best_model="score" if stop_early else None,
        greater_is_better=False,
        logging_strategy="no",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": DIM}
    config = transformers.BertConfig(
        vocab_size=ROWS, hidden_size=DIM, max_position_embeddings=8, **sizes
    )
    cache(model := transformers.BertForSequenceClassification(config), client)
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(size),
        eval_dataset=examples(size),
        optimizers=(optimizer_for(model), None),
        compute_metrics=lambda _: {"score": score(trainer.state.global_step)},
        callbacks=[Killer(), *[transformers.EarlyStoppingCallback(2)] * stop_early],
    )
    trainer.train(resume_from_checkpoint=resume or None)
    assert trainer.state.global_step == (8 if stop_early else STEPS)
    trainer.save_model(folder / "final")
    return weights(model, "bert.embeddings.word_embeddings")


def under_accelerate(client, folder, size, resume=False, kill=None, stop_early=False):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    cache(plain := nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, 2)), client)
    loader = torch.utils.data.DataLoader(examples(size), batch_size=4)
    model, optimizer, loader = accelerator.prepare(plain, optimizer_for(plain), loader)
    done = max(int(path.name) for path in folder.iterdir()) if resume else 0
    if resume:
        accelerator.load_state(folder / str(done))
    for step in range(done + SAVE_EVERY, (8 if stop_early else STEPS) + 1, SAVE_EVERY):
        for batch in loader:
            with accelerator.accumulate(model):
                logits = model(batch["input_ids"]).mean(1)
                accelerator.backward(nn.functional.cross_entropy(logits, batch["labels"]))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
        if kill and step > KILLED_AT:
            kill()
        accelerator.save_state(folder / str(step))
        accelerator.wait_for_everyone()
    if stop_early:
        accelerator.load_state(folder / "4")
    return weights(plain, "0")


FRAMEWORKS = {
    "lightning": under_lightning,
    "transformers": under_trainer,
    "accelerate": under_accelerate,
}


def runner(name, socket, folder):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if size > 1:  # as torchrun would
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), GROUP_RANK="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

    def run(job, **options):
        client = None if "plain" in job else embcache.connect(socket, f"{job}.{rank}")
        return FRAMEWORKS[name](client, folder / job, size, **options)

    return run


def die():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise Killed


def run_until_killed(name, socket, folder, kill):
    runner(name, socket, folder)("killed", kill=kill)


def compare(name, socket, folder):
    run = runner(name, socket, folder)
    calm = run("calm")
    assert_close(calm, run("plain"), 1e-4)
    assert_same(run("killed", resume=True), calm)
    best = run("best", stop_early=True)
    assert_close(best, run("plain-best", stop_early=True), 1e-4)
    assert (torch.tensor(best[0]) - torch.tensor(calm[0])).abs().max() > 0.01


@pytest.mark.parametrize("name", FRAMEWORKS if FULL else ["accelerate"])
def test_model_follows_the_plain_one_resumes_and_stops_early(daemon, tmp_path, name):
    pytest.importorskip(name)
    with pytest.raises(Killed):
        run_until_killed(name, daemon.socket, tmp_path, interrupt)
    compare(name, daemon.socket, tmp_path)


@pytest.mark.skipif(not FULL, reason="`make test-jobs` runs it")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_so_does_a_job_whose_ranks_and_daemon_are_killed(daemon, tmp_path, name, ranks):
    run_ranks(ranks, run_until_killed, name, daemon.socket, tmp_path, die, dying=range(ranks))
    daemon.kill()
    run_ranks(ranks, compare, name, daemon.start().socket, tmp_path)


def test_modules_that_a_transformers_model_makes_load_with_from_pretrained(client, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.words = Embedding(declare(client))
            self.both = embcache.torch.EmbeddingCollection([declare(client, n) for n in "ab"])
            self.head = nn.Linear(DIM, 2)
            snapshot_on_save(self)
            self.post_init()

        def forward(self, keys):
            return self.head(self.words(keys) + self.both({"a": keys, "b": keys})["b"])

    def train(model):
        optimizer = optimizer_for(model)
        optimizer.zero_grad()
        model(torch.arange(ROWS)).sum().backward()
        optimizer.step()
        return model(torch.arange(ROWS)).detach()

    expected = train(model := Model(transformers.PretrainedConfig()))
    model.save_pretrained(tmp_path)
    later = train(model)
    loaded = Model.from_pretrained(tmp_path)
    assert_same(loaded(torch.arange(ROWS)), expected)
    assert_same(train(loaded), later)
