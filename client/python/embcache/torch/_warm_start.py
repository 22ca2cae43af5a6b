"""Filling tables from the checkpoint of a job that ran without them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

import embcache

from ._base import cached_modules, proxies_of_one_model
from ._collections import Collection, EmbeddingBagCollection
from ._pretrained import spans, write_owned
from ._proxy import Proxy
from ._saved_tensors import SavedState, SavedTensor

_STEPS = ("step", "iter")  # torch's name, and TorchRec's
_TORCHREC_STATES = {"momentum1": ("sum", "exp_avg"), "momentum2": ("exp_avg_sq",)}


@dataclass(frozen=True)
class _Source:
    arrays: dict[str, SavedTensor]
    step: int
    names: list[str]


def warm_start(
    model: nn.Module,
    *checkpoints: str | os.PathLike[str],
    state: bool = True,
    step: int | None = None,
    weights: Mapping[str, str] | None = None,
    states: Mapping[str, str] | None = None,
) -> list[str]:
    """Streams saved rows into the model's tables, and returns the names of the entries it used.

    Each checkpoint is a file of ``torch.save()`` or a folder of ``torch.distributed.checkpoint``.
    A table's weight is found by its module's path, and its optimizer state beside that name or else
    by its shape. Where that is ambiguous, ``weights`` and ``states`` map a table's name to the
    entry, or to what the entries begin with, as in ``{"users": "optimizer.state.0"}``. ``step`` is
    the step count of tables for which none was saved. With several ranks, all make this call.
    """
    ranks = proxies_of_one_model(model, "warm_start()")[0].ranks
    wanted = _former_weights(model)
    if unknown := {*(weights or {}), *(states or {})} - {proxy.table.name for proxy in wanted}:
        raise embcache.InvalidError(f"the model has no tables {sorted(unknown)}")

    def find() -> dict[Proxy, _Source]:
        saved = _Entries(map(SavedState, checkpoints))
        sources = {}
        takers: dict[str, str] = {}
        for proxy, former in wanted.items():
            table = proxy.table
            weight = (weights or {}).get(table.name) or saved.weight(table, former)
            own = (states or {}).get(table.name)
            trained = state and proxy.requires_grad
            entries = saved.state(table, weight, own) if trained else {}
            sources[proxy] = saved.source(table, weight, entries, trained, step)
            guessed = [weight] * (table.name not in (weights or {}))
            for name in [*guessed, *(() if own else entries.values())]:
                if (other := takers.setdefault(name, table.name)) != table.name:
                    raise embcache.NotFoundError(
                        f'{name} may belong to table "{other}" or to "{table.name}"; name what '
                        "each has with weights= and states=, or warm-start only a part of the model"
                    )
        return sources

    def fill() -> None:
        for proxy, source in sources.items():
            _fill(proxy, source)

    # Everything is found and checked before the first row changes.
    sources = ranks.together(find)
    ranks.together(fill)
    return [name for source in sources.values() for name in source.names]


def _fill(proxy: Proxy, source: _Source) -> None:
    proxy.mismatch = None
    proxy.table.advance(source.step)  # first, so that the rows are stamped as new
    proxy.table.client.advance(source.step)
    if proxy.owner in (None, proxy.ranks.rank):
        for start, stop in spans(source.arrays["weight"].shape[0], proxy.table.dim):
            rows = {name: saved.rows(start, stop) for name, saved in source.arrays.items()}
            if proxy.table.spec.per_row_step and len(rows) > 1:
                rows["step"] = torch.full((stop - start,), float(source.step))
            write_owned(proxy, start, **rows)


def _former_weights(model: nn.Module) -> dict[Proxy, list[str]]:
    """The name that each table's weight had in plain torch or TorchRec, split at its dots."""
    names: dict[Proxy, list[str]] = {}
    for path, module in cached_modules(model):
        if not isinstance(module, Collection):
            names.setdefault(module._proxies["rows"], f"{path}.weight".lstrip(".").split("."))
            continue
        if module._after_backward is not None:  # a Sharder has put it inside a module of its own
            path = path.rpartition(".")[0]
        kind = "embedding_bags" if isinstance(module, EmbeddingBagCollection) else "embeddings"
        for config, proxy in zip(module._configs, module._proxies.values(), strict=True):
            names.setdefault(proxy, f"{path}.{kind}.{config.name}.weight".lstrip(".").split("."))
    return names


def _closest(names: Iterable[str], former: Sequence[str]) -> list[str]:
    """Those that end most like ``former``. Wrappers and checkpoints put their own names first."""

    def shared(name: str) -> int:
        pairs = list(zip(reversed(name.split(".")), reversed(former)))
        return next((at for at, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))

    scores = {name: shared(name) for name in names}
    best = max([min(2, len(former)), *scores.values()])
    return [name for name, score in scores.items() if score == best]


class _Entries:
    def __init__(self, checkpoints: Iterable[SavedState]) -> None:
        self._files: dict[str, SavedState] = {}
        self._repeated: set[str] = set()
        for saved in checkpoints:
            self._repeated |= self._files.keys() & saved.shapes.keys()
            self._files |= dict.fromkeys(saved.shapes, saved)
        self._shapes = {name: saved.shapes[name] for name, saved in self._files.items()}
        # An optimizer's entries are state.PARAMETER.NAME, or state.PARAMETER.TABLE.NAME.
        self._states: dict[str, dict[str, str]] = {}
        for name in self._shapes:
            if ".state." in f".{name}":
                stem, weight, _ = name.rpartition(".weight.")
                parameter = stem + ".weight" if weight else name.rpartition(".")[0]
                self._states.setdefault(parameter, {})[name.rpartition(".")[2]] = name

    def weight(self, table: embcache.Table, former: Sequence[str]) -> str:
        found = _closest((name for name, shape in self._shapes.items() if shape), former)
        if len(found) != 1:
            raise embcache.NotFoundError(
                f"the checkpoint has {found or 'nothing'} for {'.'.join(former)}; name the one "
                f'weight of this table, as in weights={{"{table.name}": ...}}'
            )
        return found[0]

    def state(self, table: embcache.Table, weight: str, given: str | None) -> dict[str, str]:
        """The entries of the optimizer's state for this weight, by the last part of their names."""
        if given is not None:
            found = [given] * (given in self._states)
        elif not (found := _closest(self._states, weight.split("."))):
            found = self._states_by_shape(weight)
        if len(found) == 1:
            return self._states[found[0]]
        if given is None and not found and not table._states:
            return {}
        raise embcache.NotFoundError(
            f"the checkpoint has {found or 'no'} optimizer state that could be that of {weight}; "
            f'name it, as in states={{"{table.name}": "optimizer.state.0"}}, or pass state=False'
        )

    def _states_by_shape(self, weight: str) -> list[str]:
        """A plain optimizer numbers its parameters, so only a shape that is unique says which."""
        shape = self._shapes.get(weight) or (0,)
        shapes = shape, shape[:1] + (1,)
        found = [
            parameter
            for parameter, entries in self._states.items()
            if parameter.rpartition(".")[2].isdigit()
            and any(self._shapes[name] in shapes for name in entries.values())
        ]
        alike = [n for n, s in self._shapes.items() if s == shape and ".state." not in f".{n}"]
        return found if len(alike) == 1 or len(found) > 1 else []

    def source(
        self,
        table: embcache.Table,
        weight: str,
        entries: Mapping[str, str],
        with_state: bool,
        step: int | None,
    ) -> _Source:
        arrays, counter = {"weight": weight}, None
        for last, name in entries.items():
            if last in _STEPS:
                counter = name
            else:
                ours = [own for own in _TORCHREC_STATES.get(last, ()) if own in table._states]
                arrays[ours[0] if ours else last] = name
        if with_state and arrays.keys() != {"weight", *table._states} - {"step"}:
            raise embcache.ConflictError(
                f'table "{table.name}" keeps {list(table._states)} for {table.optimizer}, but the '
                f"checkpoint has {list(entries.values())}; declare it alike, or pass state=False"
            )
        rows = (self._shapes.get(weight) or (0,))[0]
        for array, name in arrays.items():
            shape = (rows, *table._states.get(array, (table.dim,)))
            if name in self._repeated:
                raise embcache.ConflictError(f"several of the checkpoints have {name}")
            if self._shapes.get(name) not in (shape, (*shape, 1)):
                raise embcache.ConflictError(
                    f'table "{table.name}" needs a {array} of shape {shape}, but {name} is '
                    f"{self._shapes.get(name) or 'no tensor in the checkpoint'}"
                )
        if counter is not None:
            step = self._files[counter].number(counter)
        if step is None and with_state and table._traits.has_betas:
            raise embcache.NotFoundError(
                f"the checkpoint has no step count for {weight}, which Adam needs; pass step="
            )
        if table.step not in (0, step):
            raise embcache.ConflictError(
                f'table "{table.name}" has been trained to step {table.step}; a job that is '
                "restarted should restore its own checkpoint"
            )
        tensors = {array: self._files[name].tensor(name) for array, name in arrays.items()}
        return _Source(tensors, step or 0, [*arrays.values(), *filter(None, [counter])])
