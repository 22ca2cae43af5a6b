"""A connection's handle, and how its calls fail."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Generator
from typing import Any, NoReturn, TypeVar

from embcache._errors import BY_CODE, Error, InvalidError
from embcache._native import CError, COptions, Hook, library, named_options

T = TypeVar("T")


def catching(raised: dict[int, BaseException], work: Callable[..., object]) -> Callable[..., bool]:
    """``work`` as a callback for C, which gives true once it has raised, and keeps the exception.

    Signal handlers run as soon as Python code does. A function would meet KeyboardInterrupt before
    its try block, where ctypes swallows it; a generator resumes inside its own.
    """

    def run() -> Generator[bool, object, None]:
        failed = False
        while True:
            try:
                for _ in itertools.repeat(None):
                    work((yield failed))
            except GeneratorExit:
                raise
            except BaseException as error:
                raised[threading.get_ident()] = error
                failed = True

    generator = run()
    next(generator)
    return generator.send


class Local:
    """An object that stands for something in this process's library, so it cannot be copied."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise InvalidError(
            f"a {type(self).__name__} belongs to one connection, and cannot be copied or pickled; "
            "connect again in the other process"
        )


class Connection:
    """Owns an embc_client. That is freed only with this object, so no call can find it gone."""

    def __init__(
        self, path: bytes | None, model: bytes, timeout: float, create: bool, snapshot: bytes | None
    ) -> None:
        self.handle = ctypes.c_void_p()
        self.lib = library()
        self.raised: dict[int, BaseException] = {}
        self.rewrites = 0  # writes, imports and restores: the changes that are not steps
        self._hook = Hook(catching(self.raised, lambda _: None))
        options = COptions(timeout, create, self._hook), *named_options(snapshot=snapshot)
        self.call(self.lib.connect_with, path, model, *options, self.handle)

    def __del__(self) -> None:
        if self.handle:
            self.lib.close(self.handle)

    def call(self, function: Any, *arguments: Any) -> None:
        error = CError()
        if function(*arguments, error) or self.raised:
            self._raise(error)

    def _raise(self, error: CError) -> None:
        if threading.get_ident() in self.raised:
            raise self.raised.pop(threading.get_ident())
        if error.status:
            code = self.lib.status_name(error.status) or b""
            raise BY_CODE.get(code.decode(), Error)(error.message.decode(errors="replace"))

    def number(self, function: Any, *arguments: Any) -> int:
        result = ctypes.c_uint64()
        self.call(function, self.handle, *arguments, result)
        return result.value

    def items(
        self, function: Any, kind: Any, convert: Callable[[Any], T], *arguments: Any
    ) -> list[T]:
        items, count = ctypes.c_void_p(), ctypes.c_size_t()
        try:
            self.call(function, self.handle, *arguments, items, count)
            array = ctypes.cast(items, ctypes.POINTER(kind))
            return [convert(array[index]) for index in range(count.value)]
        finally:
            self.lib.free_list(items)
