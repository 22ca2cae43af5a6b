"""What a model must compute, in plain NumPy. It shares no code with the daemon.

Each step is worked out in float64 from the stored rows, and its result is rounded to nearest. The
daemon works in fp32 and rounds 16-bit values stochastically, so compare with assert_rows_close().
The names follow the Python client's.
"""

import copy
from dataclasses import dataclass

import numpy as np

from harness.initial import initial_weights

# Each optimizer's state arrays, and whether one has a value for each element or one a row.
STATES = {
    "sgd": {},
    "adagrad": {"sum": "element"},
    "rowwise_adagrad": {"sum": "row"},
    "adam": {"exp_avg": "element", "exp_avg_sq": "element"},
    "partial_rowwise_adam": {"exp_avg": "element", "exp_avg_sq": "row"},
    "sparse_adam": {"exp_avg": "element", "exp_avg_sq": "element"},
    "ftrl": {"sum": "element", "linear": "element"},
}
OPTIMIZERS = tuple(STATES)


def as_keys(keys):
    if isinstance(keys, np.ndarray):
        return keys.astype(np.uint64)
    return np.array([int(key) % 2**64 for key in keys], np.uint64)


def rank_of(keys):
    """The order in which keys with one stamp expire: SplitMix64."""
    mixed = as_keys(keys) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)


def round_to(values, dtype):
    """To the nearest value of `dtype`, ties to even, as float32."""
    values = np.asarray(values, np.float32)
    if dtype == "fp16":
        return np.clip(values, -65504, 65504).astype(np.float16).astype(np.float32)
    if dtype == "bf16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return values


def ulp(values, dtype):
    """The gap between neighbouring values of `dtype`, at each of `values`."""
    fraction_bits, least = {"fp32": (23, -126), "fp16": (10, -14), "bf16": (7, -126)}[dtype]
    exponents = np.frexp(np.maximum(np.abs(values).astype(np.float64), 2.0**least))[1] - 1
    return np.ldexp(1.0, exponents - fraction_bits)


@dataclass
class Hyperparameters:
    lr: float
    lr_decay: float = 0.0
    betas: tuple = (0.9, 0.999)
    eps: float | None = None
    weight_decay: float = 0.0
    decay_mode: str = "decoupled"
    bias_correction: bool = True
    grad_scale: float = 1.0
    max_gradient: float | None = None
    max_norm: float | None = None
    l1: float = 0.0
    l2: float = 0.0
    ftrl_beta: float = 0.0


@dataclass
class Table:
    name: str
    dim: int
    optimizer: str
    dtype: str = "fp32"
    state_dtype: str = "fp32"
    init: str = "uniform"
    init_scale: float = 0.01
    seed: int = 0
    initial_accumulator: float = 0.0
    ttl_steps: int = 0
    per_row_step: bool = False
    admit_after: int = 1
    max_rows: int = 0

    def __post_init__(self):
        self.step = 0
        self.ttl_in_force = self.ttl_steps  # alter() reaches it only with the next step
        self.waiting = {}  # each such key's count and stamp
        # The rows that were ever changed, expired ones too, in the order of their keys.
        self.stored_keys = np.zeros(0, np.uint64)
        self.stamps = np.zeros(0, np.int64)
        self.arrays = self.initial(self.stored_keys)

    @property
    def states(self):
        return STATES[self.optimizer] | ({"step": "row"} if self.per_row_step else {})

    def dtype_of(self, array):
        if array == "weight":
            return self.dtype
        return "fp32" if self.states[array] == "row" else self.state_dtype

    def initial(self, keys):
        weight = initial_weights(self.name, self.seed, self.init, self.init_scale, self.dim, keys)
        rows = {"weight": round_to(weight, self.dtype)}
        for name, kind in self.states.items():
            shape = (len(keys), self.dim) if kind == "element" else (len(keys),)
            value = self.initial_accumulator if name == "sum" else 0.0
            rows[name] = round_to(np.full(shape, value), self.dtype_of(name))
        return rows

    @property
    def alive(self):
        return self.step - self.stamps < (self.ttl_in_force or np.inf)

    def keys(self):
        """Of the rows that exist, sorted as unsigned."""
        return self.stored_keys[self.alive]

    def __len__(self):
        return int(self.alive.sum())

    def read(self, keys):
        keys = as_keys(keys)
        exists = np.isin(keys, self.keys())
        places = np.searchsorted(self.stored_keys, keys[exists])
        rows = {}
        for name, fresh in self.initial(keys[~exists]).items():
            rows[name] = np.empty((len(keys), *fresh.shape[1:]), np.float32)
            rows[name][~exists] = fresh
            rows[name][exists] = self.arrays[name][places]
        return rows

    def write(self, keys, **arrays):
        """State left out is reset. Where a key is given twice, the last row stays."""
        keys = as_keys(keys)
        rows = self.initial(keys)
        for name, values in arrays.items():
            rows[name] = round_to(values, self.dtype_of(name)).reshape(rows[name].shape)
        # np.unique keeps the first of equal keys. No array is changed in place, so copies share.
        self.stored_keys, kept = np.unique(
            np.concatenate([keys[::-1], self.stored_keys]), return_index=True
        )
        self.stamps = np.concatenate([np.full(len(keys), self.step), self.stamps])[kept]
        self.arrays = {
            name: np.concatenate([rows[name][::-1], old])[kept] for name, old in self.arrays.items()
        }
        self._stop_waiting(keys)

    def _keep(self, kept):
        self.stored_keys, self.stamps = self.stored_keys[kept], self.stamps[kept]
        self.arrays = {name: array[kept] for name, array in self.arrays.items()}

    def _stop_waiting(self, keys):
        gone = set(keys.tolist())
        self.waiting = {key: entry for key, entry in self.waiting.items() if key not in gone}

    def delete(self, keys):
        self._keep(~np.isin(self.stored_keys, as_keys(keys)))
        self._stop_waiting(as_keys(keys))

    def alter(self, **changes):
        self._keep(self.alive)
        vars(self).update({name: value or 0 for name, value in changes.items()})

    def _count_step(self, keys):
        """Raises the step count, and says which of the step's keys have a row now."""
        counts = np.array([self.waiting.get(key, (0,))[0] + 1 for key in keys.tolist()], int)
        admitted = np.isin(keys, self.keys()) | (counts >= self.admit_after)
        self.step += 1
        self.ttl_in_force = self.ttl_steps
        waiting = self.waiting | {
            key: (count, self.step) for key, count in zip(keys.tolist(), counts.tolist())
        }
        ttl = self.ttl_steps or np.inf
        self.waiting = {key: entry for key, entry in waiting.items() if self.step - entry[1] < ttl}
        return admitted

    def bound(self, rows, waiting):
        """After a step, leaves the newest rows and waiting keys: as many as the daemon has left.

        max_rows allows a range of numbers, and this holds the daemon to that range.
        """
        self._keep(self.alive)
        self._keep(~self._expired(self.stored_keys, self.stamps, rows))
        keys = as_keys(self.waiting)
        stamps = np.array([stamp for _, stamp in self.waiting.values()], np.int64)
        self._stop_waiting(keys[self._expired(keys, stamps, waiting)])

    def _expired(self, keys, stamps, left):
        bound, own = self.max_rows or np.inf, np.sum(stamps == self.step)
        if len(keys) <= bound:
            assert left == len(keys), f"{self} has {left} keys"
        else:
            assert max(own, min(0.9 * bound, bound - 4)) <= left <= max(own, bound), (self, left)
        expired = np.zeros(len(keys), bool)
        expired[np.lexsort((rank_of(keys), stamps))[: len(keys) - left]] = True
        return expired

    def update(self, keys, g, h):
        """One step, for distinct `keys` with summed gradients `g`. With max_rows, call bound()."""
        rows = self.read(keys)
        admitted = self._count_step(keys)
        keys, g = keys[admitted], g[admitted]
        rows = {name: values[admitted].astype(np.float64) for name, values in rows.items()}
        lr = h.lr / (1 + (self.step - 1) * h.lr_decay)
        w = rows["weight"]
        if h.decay_mode == "l2":
            g = g + h.weight_decay * w
        else:
            w = w * (1 - lr * h.weight_decay)
        if self.optimizer != "ftrl":
            w = w - lr * self._direction(rows, g, h)
        elif lr:
            w = self._follow_leader(rows, w, g, lr, h)
        if h.max_norm and (lr or self.optimizer != "ftrl"):
            w = w * h.max_norm / np.maximum(np.linalg.norm(w, axis=1, keepdims=True), h.max_norm)
        self.write(keys, **{**rows, "weight": w})

    def _follow_leader(self, rows, w, g, lr, h):
        """FTRL. Moves the state in `rows` on, and gives the new weights."""
        old_root, root = np.sqrt(rows["sum"]), np.sqrt(rows["sum"] + g * g)
        rows["sum"] += g * g
        z = rows["linear"] = rows["linear"] + g - (root - old_root) / lr * w
        divisor = (root + h.ftrl_beta) / lr + 2 * h.l2
        return (np.clip(z, -h.l1, h.l1) - z) / np.where(divisor > 0, divisor, np.inf)

    def _direction(self, rows, g, h):
        """Moves the state in `rows` on, and gives what is to be subtracted for a rate of 1."""
        if self.optimizer == "sgd":
            return g
        eps = h.eps or (1e-10 if self.optimizer == "adagrad" else 1e-8)
        rowwise = "row" in STATES[self.optimizer].values()
        square = (g * g).mean(axis=1) if rowwise else g * g
        column = (slice(None), None) if rowwise else ...
        if "sum" in rows:
            rows["sum"] += square
            return g / (np.sqrt(rows["sum"][column]) + eps)
        assert self.optimizer in ("adam", "partial_rowwise_adam", "sparse_adam")
        beta1, beta2 = h.betas
        m = rows["exp_avg"] = beta1 * rows["exp_avg"] + (1 - beta1) * g
        rows["exp_avg_sq"] = beta2 * rows["exp_avg_sq"] + (1 - beta2) * square
        v = rows["exp_avg_sq"][column]
        t = self.step
        if self.per_row_step:
            rows["step"] += 1
            t = rows["step"][:, None]
        c1, c2 = (1 - beta1**t, 1 - beta2**t) if h.bias_correction else (1, 1)
        if self.optimizer == "sparse_adam":
            return np.sqrt(c2) / c1 * m / (np.sqrt(v) + eps)
        return m / c1 / (np.sqrt(v / c2) + eps)


@dataclass
class Feature:
    table: Table
    keys: object
    offsets: object = None
    pooling: str = "sum"
    weights: object = None

    def occurrences(self):
        """The number of bags, and each key's bag and factor."""
        count = len(self.keys)
        lengths = np.ones(count, int) if self.pooling == "none" else np.diff(self.offsets)
        bags = np.repeat(np.arange(len(lengths)), lengths)
        factors = np.ones(count) if self.weights is None else np.asarray(self.weights, np.float64)
        return len(lengths), bags, factors / lengths[bags] if self.pooling == "mean" else factors

    def output(self):
        bag_count, bags, factors = self.occurrences()
        output = np.zeros((bag_count, self.table.dim))
        np.add.at(output, bags, factors[:, None] * self.table.read(self.keys)["weight"])
        return output.astype(np.float32)


class Model:
    def __init__(self):
        self.tables = {}
        self.step_count = 0

    def table(self, name, **spec):
        return self.tables.setdefault(name, Table(name, **spec))

    def copy(self):
        """Stands for a commit or a snapshot. Cheap."""
        other = copy.copy(self)
        other.tables = {name: copy.copy(table) for name, table in self.tables.items()}
        return other

    def lookup(self, features):
        return [feature.output() for feature in features]

    def _gradients(self, work, per_table, common):
        """For each table that has a gradient: its distinct keys, their sums, and its settings."""
        by_table = {}
        for features, gradients in work:
            for feature, gradient in zip(features, gradients, strict=True):
                if gradient is not None:
                    by_table.setdefault(feature.table.name, []).append((feature, gradient))
        for name, pairs in by_table.items():
            h = Hyperparameters(**{**common, **(per_table or {}).get(name, {})})
            keys = np.unique(np.concatenate([as_keys(feature.keys) for feature, _ in pairs]))
            sums = np.zeros((len(keys), self.tables[name].dim))
            for feature, gradient in pairs:
                scaled = h.grad_scale * np.asarray(gradient, np.float64)
                if h.max_gradient:
                    scaled = np.clip(scaled, -h.max_gradient, h.max_gradient)
                _, bags, factors = feature.occurrences()
                places = np.searchsorted(keys, as_keys(feature.keys))
                np.add.at(sums, places, factors[:, None] * scaled[bags])
            yield name, keys, sums, h

    def measure(self, work, per_table=None, **common):
        gradients = self._gradients(work, per_table, {"lr": 0.0, **common})
        return {name: float((sums**2).sum()) for name, _, sums, _ in gradients}

    def step(self, work, per_table=None, **common):
        """`work` is [(features, gradients)]. Returns the keys updated, by table name."""
        touched = {}
        for name, keys, sums, h in self._gradients(work, per_table, common):
            self.tables[name].update(keys, sums, h)
            touched[name] = keys
        self.step_count += 1
        return touched


def assert_rows_close(actual, table, keys, tolerance=1e-5):
    """Holds rows read from a daemon to a reference table's. 16-bit values may be one ulp off."""
    expected = table.read(keys)
    assert set(actual) == set(expected)
    for name, wanted in expected.items():
        got = np.reshape(actual[name], wanted.shape)
        # Sums of squares are often smaller than the tolerance itself.
        squares = name in ("sum", "exp_avg_sq")
        scale = np.clip(wanted.max(initial=0), 1e-4, 1) if squares else 1
        allowed = tolerance * (scale + np.abs(wanted)) + ulp(wanted, table.dtype_of(name))
        wrong = np.argwhere(~(np.abs(got - wanted) <= allowed))
        assert len(wrong) == 0, (
            f"{name} of {table} differs in {len(wrong)} places; the first is key "
            f"{as_keys(keys)[wrong[0][0]]}: {got[tuple(wrong[0])]}, not {wanted[tuple(wrong[0])]}"
        )


def assert_same_bits(actual, expected):
    """For two dicts of float32 arrays, as read() gives them."""
    assert set(actual) == set(expected)
    for name, wanted in expected.items():
        got = np.reshape(actual[name], wanted.shape)
        np.testing.assert_array_equal(got.view(np.uint32), wanted.view(np.uint32), err_msg=name)
