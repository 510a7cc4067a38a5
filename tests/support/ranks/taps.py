"""Listens in on what a rank sends and receives."""

from fxplace.distributed.peers import Peers
from fxplace.distributed.process_groups import ProcessGroups


def tap_groups(before):
    """Calls `before(verb, tensors, *rest)` ahead of every message and collective of this process's steps."""
    among, wire = ProcessGroups.among, Peers.wire

    class Tapped:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, verb):
            return lambda *args: (before(verb, *args), getattr(self._backend, verb)(*args))[1]

    def tapped_wire(*args, **kwargs):
        found = wire(*args, **kwargs)
        return found if isinstance(found.group, Tapped) else found._replace(group=Tapped(found.group))

    ProcessGroups.among, Peers.wire = lambda *args: Tapped(among(*args)), tapped_wire
