"""PyTorch modules whose rows live in embcached.

Whatever is done with them and with ``torch.optim`` either matches torch's own modules or raises.
docs/pytorch.md is the manual, docs/porting.md covers frameworks, and
docs/scaling.md several ranks.
"""

from ._base import snapshot_on_save
from ._checkpoints import Checkpoints
from ._collections import EmbeddingBagCollection, EmbeddingCollection, TableConfig
from ._combined import Combined
from ._convert import convert
from ._keys import key_of
from ._modules import Embedding, EmbeddingBag
from ._optimizer import Optimizer, clip_grad_norm_, dense_parameters
from ._prefetch import Prefetcher
from ._ranks import shard_of
from ._warm_start import warm_start

__all__ = [
    "Checkpoints",
    "Combined",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Optimizer",
    "Prefetcher",
    "TableConfig",
    "clip_grad_norm_",
    "convert",
    "dense_parameters",
    "key_of",
    "shard_of",
    "snapshot_on_save",
    "warm_start",
]
