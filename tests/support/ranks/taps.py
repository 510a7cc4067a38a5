"""Listens in on what a rank sends and receives."""

from fxplace.distributed.process_groups import ProcessGroups


def tap_groups(before):
    """Calls `before(verb, tensors, *rest)` ahead of every message and collective of this process's steps."""
    among = ProcessGroups.among

    class Tapped:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, verb):
            return lambda *args: (before(verb, *args), getattr(self._backend, verb)(*args))[1]

    ProcessGroups.among = lambda *args: Tapped(among(*args))
