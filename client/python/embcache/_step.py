"""Steps, and measuring them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from numpy.typing import ArrayLike

from embcache._arguments import address, choice, floats, listed, real
from embcache._connection import Connection
from embcache._errors import InvalidError
from embcache._lookup import Batch
from embcache._memory import DeviceArray, device_address
from embcache._native import BACKWARD, HYPERPARAMETERS, OPTION_LIST, POINTER_BYTES, named_options
from embcache._optimizers import optimizer_traits
from embcache._table import Table


class Hyperparameters(TypedDict, total=False):
    """A step's keyword arguments, as docs/optimizers.md defines them. None means the default."""

    lr: float
    lr_decay: float
    betas: tuple[float, float]
    eps: float | None
    weight_decay: float
    decay_mode: str
    bias_correction: bool
    grad_scale: float
    max_gradient: float | None
    max_norm: float | None
    l1: float | None
    l2: float | None
    ftrl_beta: float | None


Backwards = Iterable[tuple[Batch, Iterable[ArrayLike | DeviceArray | None]]]
PerTable = Mapping[Table, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]

_DECAY_MODES = ("decoupled", "l2")
_OPTIONS = ("l1", "l2", "ftrl_beta")
_NO_OPTIONS = OPTION_LIST.pack(0, 0)
_NAMES = frozenset(Hyperparameters.__annotations__)


def _pack_hyperparameters(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> bytes:
    if not _NAMES.issuperset(given):
        unknown = next(name for name in given if name not in _NAMES)
        known = ", ".join(Hyperparameters.__annotations__)
        raise InvalidError(f"there is no hyperparameter {unknown!r}; there are {known}")

    def number(name: str) -> float:
        value = given.get(name)
        default: float = defaults[name]
        return default if value is None else value if type(value) is float else real(value, name)

    if given.get("lr") is None:
        raise InvalidError("a step needs lr")
    betas = given.get("betas")
    if betas is None:
        betas = defaults["beta1"], defaults["beta2"]
    else:
        betas = [real(beta, "betas") for beta in listed(betas, "betas")]
    if len(betas) != 2:
        raise InvalidError(f"betas must be two numbers, not {len(betas)}")
    mode, correction = given.get("decay_mode"), given.get("bias_correction")
    if correction not in (None, True, False):
        raise InvalidError(f"bias_correction must be True or False, not {correction!r}")
    return HYPERPARAMETERS.pack(
        number("lr"),
        number("lr_decay"),
        *betas,
        number("eps"),
        number("weight_decay"),
        number("grad_scale"),
        number("max_gradient"),
        number("max_norm"),
        defaults["decay_mode"] if mode is None else choice(mode, _DECAY_MODES, "decay_mode"),
        defaults["bias_correction"] if correction is None else correction,
    )


class _Arguments:
    """What embc_step() and embc_measure() take, and all that it points to."""

    def __init__(
        self,
        connection: Connection,
        backwards: Backwards,
        per_table: PerTable | None,
        shared: Mapping[str, Any],
        with_options: bool,
    ) -> None:
        self._connection = connection
        self._with_options = with_options
        self._kept: list[object] = []
        self.batches: list[Batch] = []
        self.tables: dict[int, Table] = {}  # those with a gradient, by handle
        packed = b"".join([self._backward(pair) for pair in listed(backwards, "a step's batches")])
        updates = self._updates(self._overrides(per_table), shared)
        self.packed = connection.handle, packed, len(self.batches), b"".join(updates), len(updates)

    def _backward(self, pair: Any) -> bytes:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or type(pair[0]) is not Batch:
            raise InvalidError("a step takes a list of pairs: [(batch, [gradient, ...]), ...]")
        batch, gradients = pair[0], listed(pair[1], "a batch's gradients")
        which = f"batch {len(self.batches)}"
        if len(gradients) != len(batch._tables):
            raise InvalidError(
                f"{which} needs a list of {len(batch._tables)} gradients, one or None for each "
                f"feature, not {len(gradients)}"
            )
        addresses = []
        try:
            for gradient, table, shape in zip(gradients, batch._tables, batch._shapes):
                if gradient is None:
                    addresses.append(0)
                    continue
                if type(gradient) is DeviceArray:
                    at = device_address(gradient, shape, self._connection.handle, "its gradient")
                else:
                    gradient = floats(gradient, shape, "its gradient")
                    at = address(gradient)
                addresses.append(at)
                self._kept.append(gradient)
                self.tables[table._handle] = table
        except InvalidError as error:
            raise InvalidError(f"{which}, feature {len(addresses)}: {error}") from None
        pointers = bytearray(struct.pack(f"{len(addresses) + 1}P", *addresses, 0))
        self._kept.append(pointers)
        self.batches.append(batch)
        pointers_at = ctypes.addressof(ctypes.c_char.from_buffer(pointers))
        return BACKWARD.pack(batch._owner.value, pointers_at)

    def _overrides(self, per_table: PerTable | None) -> dict[str, Mapping[str, Any]]:
        if per_table is None:
            return {}
        if not isinstance(per_table, Mapping):
            raise InvalidError("per_table must map tables to dicts of hyperparameters")
        overrides = {}
        for table, own in per_table.items():
            if not isinstance(table, Table | str) or not isinstance(own, dict | Mapping):
                raise InvalidError("per_table must map tables to dicts of hyperparameters")
            # A misspelt name would silently give its table the shared values.
            if isinstance(table, str) and not any(
                known.name == table for batch in self.batches for known in batch._tables
            ):
                raise InvalidError(f'per_table names "{table}", which no feature of the step has')
            overrides[table if isinstance(table, str) else table.name] = own
        return overrides

    def _updates(
        self, overrides: dict[str, Mapping[str, Any]], shared: Mapping[str, Any]
    ) -> list[bytes]:
        if not self.tables:
            _pack_hyperparameters(
                {"lr": 0.0, **shared}, optimizer_traits(0).defaults
            )  # only checks
        updates = []
        last: tuple[object, object] | None = None
        for handle, table in self.tables.items():
            own, defaults = overrides.get(table.name), table._traits.defaults
            try:
                if not _same(last, (own, defaults)):  # most tables take what the one before did
                    given = {**shared, **own} if own else shared
                    packed = _pack_hyperparameters(given, defaults) + self._options(given)
            except InvalidError as error:
                raise InvalidError(f'table "{table.name}": {error}') from None
            last = own, defaults
            updates.append(POINTER_BYTES.pack(handle) + packed)
        return updates

    def _options(self, given: Mapping[str, Any]) -> bytes:
        if not self._with_options:
            return b""
        values = {name: real(given[name], name) for name in _OPTIONS if given.get(name) is not None}
        if not values:
            return _NO_OPTIONS
        options, count = named_options(**values)
        self._kept.append(options)
        return OPTION_LIST.pack(ctypes.addressof(options), count)


def _same(left: object, right: object) -> bool:
    try:
        return left == right
    except (ValueError, RuntimeError):  # arrays and tensors have no plain answer
        return False


def step(
    connection: Connection,
    backwards: Backwards,
    per_table: PerTable | None,
    shared: Mapping[str, Any],
) -> int:
    arguments = _Arguments(connection, backwards, per_table, shared, with_options=True)
    if not arguments.batches:
        raise InvalidError("a step needs at least one batch")
    connection.call(connection.lib.step_with, *arguments.packed)
    step_count: int = connection.lib.batch_step_count(arguments.batches[0]._owner)
    return step_count


def measure(
    connection: Connection,
    backwards: Backwards,
    per_table: PerTable | None,
    shared: Mapping[str, Any],
) -> dict[str, float]:
    arguments = _Arguments(
        connection, backwards, per_table, {"lr": 0.0, **shared}, with_options=False
    )
    norms = (ctypes.c_double * len(arguments.tables))()
    connection.call(connection.lib.measure, *arguments.packed, norms)
    return {table.name: norm for table, norm in zip(arguments.tables.values(), norms)}
