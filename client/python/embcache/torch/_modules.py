"""Embedding and EmbeddingBag."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

import embcache
from embcache._table import Alterations

from ._bags import Bags, integers, read_bags, unnest
from ._base import CachedModule, Device
from ._pretrained import write_weights
from ._tracing import eager, leaf

if TYPE_CHECKING:
    from typing_extensions import Unpack

Self = TypeVar("Self", bound="_OneTable")

# Arguments of torch's modules: the value that is accepted, and what to do in place of any other.
_TORCH_OPTIONS: dict[str, tuple[object, str]] = {
    "max_norm": (None, "the Optimizer's max_norm limits rows when they are updated"),
    "norm_type": (2.0, "the Optimizer's max_norm is an L2 norm"),
    "scale_grad_by_freq": (False, "scale the gradients with per_sample_weights"),
    "sparse": (True, "rows that a batch does not touch never move"),
}


def check_torch_options(module: str, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in _TORCH_OPTIONS:
            raise embcache.InvalidError(f'{module} has no argument "{name}"')
        accepted, advice = _TORCH_OPTIONS[name]
        if value != accepted:
            raise embcache.InvalidError(f"{module}: {name}={value} is not supported: {advice}")


class _OneTable(CachedModule):
    def __init__(
        self,
        table: embcache.Table,
        process_group: dist.ProcessGroup | None = None,
        *,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        _freeze: bool = False,
        **torch_options: object,
    ) -> None:
        check_torch_options(type(self).__name__, torch_options)
        super().__init__({"rows": table}, process_group, device, dtype, _freeze)
        self.embedding_dim = table.dim
        # As the int64 with the same bits.
        self.padding_idx = None if padding_idx is None else (padding_idx + 2**63) % 2**64 - 2**63

    @property
    def table(self) -> embcache.Table:
        return self._proxies["rows"].table

    @classmethod
    def from_pretrained(
        cls: type[Self],
        table: embcache.Table,
        embeddings: torch.Tensor,
        freeze: bool = True,
        *,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Self:
        """Writes ``embeddings`` to the table as keys 0 to N - 1, and returns a module on it.

        With a process group, every rank passes the whole tensor and writes the rows that it owns.
        """
        if not isinstance(table, embcache.Table) or not isinstance(embeddings, torch.Tensor):
            raise embcache.InvalidError("from_pretrained() takes a table, then a tensor")
        if embeddings.dim() != 2 or embeddings.shape[1] != table.dim:
            raise embcache.InvalidError(
                f'table "{table.name}" needs embeddings of shape [N, {table.dim}], '
                f"not {list(embeddings.shape)}"
            )
        if padding_idx is not None and padding_idx < 0:
            padding_idx += len(embeddings)
        options = {"device": embeddings.device, "dtype": embeddings.dtype, **options}
        module = cls(table, padding_idx=padding_idx, _freeze=freeze, **options)
        if not embeddings.is_meta:
            module._check_padding(embeddings)
            write_weights(module._proxies["rows"], embeddings)
        return module

    def delete(self, keys: Any) -> None:
        """As ``Table.delete()``. All ranks call it, and each may name the keys of any shard."""
        self._delete(self._proxies["rows"], keys)

    def alter(self, **changes: Unpack[Alterations]) -> None:
        """As ``Table.alter()``. All ranks call it alike."""
        self._alter([self._proxies["rows"]], changes)

    def _check_padding(self, embeddings: torch.Tensor) -> None:
        """Raises if the padding row of these weights could not be kept."""

    def _unpadded(self, bags: Bags) -> Bags:
        return bags if self.padding_idx is None else bags.without(self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"


class Embedding(_OneTable):
    """``nn.Embedding(sparse=True)`` over a table. Any int64 value is a key.

    ``padding_idx`` names a key that gets no gradient, and reads as zeros unless it has a row.
    With ``process_group``, each rank's table holds the rows that ``shard_of()`` gives it.
    """

    @leaf
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not getattr(input, "is_nested", False):
            return self._rows(input)
        keys, offsets = unnest(input, "keys")
        return torch.nested.nested_tensor_from_jagged(self._rows(keys), offsets.to(self.device))

    @eager
    def prefetch(self, input: torch.Tensor) -> None:
        """Names the argument of a coming forward(). It changes speed and nothing else."""
        keys = unnest(input, "keys")[0] if getattr(input, "is_nested", False) else input
        self._prefetch([self._unpadded(Bags(self._proxies["rows"], integers(keys, "keys")))])

    def _rows(self, keys: torch.Tensor) -> torch.Tensor:
        bags = Bags(self._proxies["rows"], integers(keys, "keys"))
        (rows,) = self._fetch([self._unpadded(bags)])
        if self.padding_idx is not None:
            kept = torch.from_numpy(np.flatnonzero(bags.keys != self.padding_idx))
            padding = self._padding_row(self.padding_idx).expand(len(bags.keys), -1)
            rows = padding.index_copy(0, kept.to(self.device), rows)
        return rows.view(*keys.shape, self.embedding_dim)

    def alter(self, **changes: Unpack[Alterations]) -> None:
        """As ``Table.alter()``. All ranks call it alike."""
        if self.padding_idx is not None and any(self._padding_values(self.padding_idx)):
            self._ranks.together(lambda: self._check_padding_lasts(changes))
        super().alter(**changes)

    def _padding_row(self, key: int) -> torch.Tensor:
        values = self._padding_values(key)
        if any(values):
            self._check_padding_lasts(vars(self.table.spec))
        return torch.tensor(values, device=self.device, dtype=self.dtype)

    def _padding_values(self, key: int) -> list[float]:
        keys = np.array([key], np.int64)
        row = np.zeros(self.embedding_dim, np.float32)
        if self._proxies["rows"].owns(keys)[0]:
            found = self.table.read(keys, stamps=True)
            if found["stamps"][0] != embcache.ABSENT:
                row = found["weight"][0]
        return self._ranks.total(row)

    def _check_padding(self, embeddings: torch.Tensor) -> None:
        key = self.padding_idx
        if key is not None and 0 <= key < len(embeddings) and embeddings[key].any():
            self._check_padding_lasts(vars(self.table.spec))

    def _check_padding_lasts(self, options: Mapping[str, object]) -> None:
        option = "ttl_steps" if options.get("ttl_steps") else "max_rows"
        if options.get(option) and self._proxies["rows"].requires_grad:
            raise embcache.InvalidError(
                f'the padding row of table "{self.table.name}" is never updated, so {option} '
                f"would turn it to zeros; make it zeros, or declare the table without {option}"
            )


class EmbeddingBag(_OneTable):
    """``nn.EmbeddingBag(sparse=True)`` over a table. Any int64 value is a key.

    ``mode`` is "sum", "mean" or "max"; note that torch's own default is "mean". ``padding_idx``
    names a key that is left out of its bag. With ``process_group``, each rank's table holds the
    rows that ``shard_of()`` gives it.
    """

    def __init__(
        self,
        table: embcache.Table,
        mode: str = "sum",
        process_group: dist.ProcessGroup | None = None,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(
            table,
            process_group,
            padding_idx=padding_idx,
            device=device,
            dtype=dtype,
            **torch_options,
        )
        if mode not in ("sum", "mean", "max"):
            raise embcache.InvalidError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        self.mode = mode
        self.include_last_offset = include_last_offset

    @leaf
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._fetch([self._read(input, offsets, per_sample_weights)])[0]

    @eager
    def prefetch(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> None:
        """Names the arguments of a coming forward(). It changes speed and nothing else."""
        self._prefetch([self._read(input, offsets, per_sample_weights)])

    def _read(self, keys: torch.Tensor, *rest: torch.Tensor | None) -> Bags:
        proxy, last = self._proxies["rows"], self.include_last_offset
        bags = read_bags(
            proxy, self.mode, keys, *rest, include_last_offset=last, name=proxy.table.name
        )
        return self._unpadded(bags)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
