"""A sharder that puts the tables of a TorchRec job into embcached. docs/porting.md describes it."""

from ._sharder import Sharder

__all__ = ["Sharder"]
