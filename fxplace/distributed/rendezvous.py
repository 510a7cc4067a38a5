"""How the ranks find each other: the process group, a fresh part of its store, and the network interface."""

import atexit
import contextlib
import ipaddress
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from fxplace.core import torch_compat
from fxplace.errors import PeerError, PlacementError

INTERFACE = "GLOO_SOCKET_IFNAME"
_POLL_SECONDS = 0.01


def is_launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def default_group(timeout: float) -> Any:
    if not dist.is_initialized():
        if not is_launched():
            raise PlacementError(
                "`devices` names ranks, but there is no process group. Start the script with `torchrun`, or call "
                "`torch.distributed.init_process_group` first."
            )
        choose_interface()
        try:
            store, rank, size = next(rendezvous("env://", timeout=(patience := timedelta(seconds=timeout))))
            store = torch_compat.prefixed(store, fresh_name(store, rank, size, timeout))
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
        except RuntimeError as error:
            raise PeerError(
                f"the ranks did not all connect within {timeout:g} s: {error}\nIf all have started, set {INTERFACE} to "
                "the network interface that joins their hosts."
            ) from error
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.group.WORLD


def fresh_name(store: Any, rank: int, size: int, timeout: float) -> str:
    """The same on every rank, and never used in this store before. All must ask for their names in one order."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return f"fxplace/{store.add(f'fxplace/names of {rank}', 1)}"
    # torchrun's store outlives a restart, with all that the dead ranks wrote. So each rank asks under a random key.
    store, own, deadline = torch_compat.prefixed(store, "fxplace"), secrets.token_hex(8), time.monotonic() + timeout
    store.set(f"asking/{rank}", own)
    while missing := _yet_to_confirm(store, own, size) if rank == 0 else [0] * (not store.check([f"answer/{own}"])):
        if time.monotonic() > deadline:
            raise PeerError(f"rank {missing[0]} died, was cut off or did not call the step within {timeout:g} s.")
        time.sleep(_POLL_SECONDS)
    name = store.get(f"answer/{own}").decode() if rank else own
    store.set(f"confirmed/{name}/{rank}", "")
    return f"fxplace/{name}"


def _yet_to_confirm(store: Any, name: str, size: int) -> list[int]:
    missing = [rank for rank in range(1, size) if not store.check([f"confirmed/{name}/{rank}"])]
    for rank in missing:
        if store.check([f"asking/{rank}"]):
            store.compare_set(f"answer/{store.get(f'asking/{rank}').decode()}", "", name)
    return missing


def choose_interface() -> None:
    """Left alone, gloo takes the address of the host's name, which is often a loopback address."""
    if INTERFACE not in os.environ and (name := _named_for_nccl() or _towards_master()):
        os.environ[INTERFACE] = name


def own_address() -> str:
    """The one at which gloo listens."""
    if addresses := _addresses().get(os.environ.get(INTERFACE, "").partition(",")[0]):
        return addresses[0]
    with contextlib.suppress(OSError), socket.create_server((socket.gethostname(), 0)) as probe:
        return str(probe.getsockname()[0])
    return "127.0.0.1"


def _addresses() -> dict[str, list[str]]:
    """For each interface that is up, those that another host could use."""
    states = psutil.net_if_stats()
    found = {
        name: [each.address for each in addresses if each.family == socket.AF_INET]
        + [each.address for each in addresses if each.family == socket.AF_INET6 and "%" not in each.address]
        for name, addresses in psutil.net_if_addrs().items()
        if name in states and states[name].isup
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _named_for_nccl() -> str | None:
    """A list of prefixes. `^` excludes them, and `=` asks for whole names."""
    if not (setting := os.environ.get("NCCL_SOCKET_IFNAME")):
        return None
    words, is_exact = tuple(setting.lstrip("^=").split(",")), "=" in setting
    matches = {name: name in words if is_exact else name.startswith(words) for name in _addresses()}
    return next((name for name, is_match in matches.items() if is_match != setting.startswith("^")), None)


def _towards_master() -> str | None:
    try:
        family, kind, _, _, target = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # This sends nothing, and only looks up the route.
            source = probe.getsockname()[0]
    except (KeyError, OSError):
        return None
    interfaces, master = _addresses(), os.environ["MASTER_ADDR"]
    is_one_host = master in ("localhost", target[0]) or os.getenv("LOCAL_WORLD_SIZE", "") == os.getenv("WORLD_SIZE")
    if ipaddress.ip_address(source).is_loopback and not is_one_host:  # The master's own name for itself.
        return next((name for name in interfaces if not name.startswith(("lo", "docker", "virbr"))), None)
    return next((name for name, addresses in interfaces.items() if source in addresses), None)
