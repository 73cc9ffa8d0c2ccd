"""A dependency for each tenant or host, with a bound on how many are kept."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Unpack
from weakref import WeakValueDictionary

from stormsail import threads, validate
from stormsail.errors import SettingError
from stormsail.events import State
from stormsail.guards.dependency import Dependency, F, decorate
from stormsail.guards.guard import Args, GuardOptions, Kwargs
from stormsail.guards.options import Options, Settings

_EVICTION_CANDIDATES = 8


class PerKey:
    """`per_key[key]` is that key's own Dependency, named "name[key]" and made on first use.

    Past `max_keys`, one of the least recently used is forgotten, a healthy one if possible. One that is
    still in use, by a call or by the application, is found again, so no key ever has two.
    """

    def __init__(self, name: str, *, max_keys: int = 1000, **options: Unpack[Options]) -> None:
        self.name = validate.name("a dependency's name", name)
        self.max_keys = validate.count("max_keys", max_keys)
        self.settings = Settings().changed(options)
        self._recent: OrderedDict[Hashable, Dependency] = OrderedDict()
        self._alive: WeakValueDictionary[Hashable, Dependency] = WeakValueDictionary()
        self._has_client = False
        self._new_lock()
        threads.after_fork(self, PerKey._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._recent)

    def __getitem__(self, key: Hashable) -> Dependency:
        try:
            self._recent.move_to_end(key)
            return self._recent[key]
        except KeyError:
            pass
        with self._lock:
            dependency = self._alive.get(key)
            if dependency is None:
                dependency = Dependency(self._name_for(key), group=self.name, **self.settings.options())
                if self._has_client:
                    dependency.expect_requests()
                self._alive[key] = dependency
            if key not in self._recent and len(self._recent) >= self.max_keys:
                self._forget_one()
            self._recent[key] = dependency
            return dependency

    # Or `in` and `for` would call __getitem__ with 0, 1, 2 and so on for ever.
    __iter__ = None

    def guard(self, *, key: Callable[..., Hashable], **options: Unpack[GuardOptions]) -> Callable[[F], F]:
        """As `Dependency.guard`. `key` is called with each call's arguments, and picks the dependency."""
        if not callable(key):
            raise SettingError(f"key must be a function of the call's arguments, not {key!r}")

        def pick(args: Args, kwargs: Kwargs) -> Dependency:
            return self[key(*args, **kwargs)]

        decorator: Callable[[F], F] = decorate(None, options, None, pick)
        return decorator

    def configure(self, **options: Unpack[Options]) -> None:
        """Replace these settings for every key, present and future."""
        with self._lock:
            self.settings = self.settings.changed(options)
            members = list(self._alive.values())
        for dependency in members:
            dependency.configure(**{name: getattr(self.settings, name) for name in options})

    def expect_requests(self) -> None:
        """As `Dependency.expect_requests`, for every key, present and future."""
        with self._lock:
            members = [] if self._has_client else list(self._alive.values())
            self._has_client = True
        for dependency in members:
            dependency.expect_requests()

    def _name_for(self, key: Hashable) -> str:
        label = key if isinstance(key, str) and key.isprintable() else ascii(key)
        printable = "".join(filter(str.isprintable, label[:200]))
        return f"{self.name[:290]}[{printable}]"

    def _forget_one(self) -> None:
        for _ in range(_EVICTION_CANDIDATES):
            key, dependency = self._recent.popitem(last=False)
            if dependency._parts.circuit.phase.state is State.CLOSED:
                break
            self._recent[key] = dependency  # Forgetting it would close its breaker.
        else:
            key, dependency = self._recent.popitem(last=False)
        dependency._parts.pool.release_idle()
