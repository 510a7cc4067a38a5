"""Run two_hosts.py between two network namespaces, cut their link mid-run, and resume from the checkpoint.

Needs Linux, iproute2's `ip`, and root. Without them it says so, and exits with 77.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HOSTS = [f"fxplace-{os.getpid()}-{rank}" for rank in range(2)]
ADDRESSES = ["10.0.0.1", "10.0.0.2"]
STEPS, CUT_AFTER, TIMEOUT = 400, 25, 15
SKIPPED = 77


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def make_hosts(cleanup):
    """Their only link is the one between them."""
    for host in HOSTS:
        ip("netns", "add", host)
        cleanup.callback(ip, "netns", "delete", host)
    ip("link", "add", "name", "wire", "netns", HOSTS[0], "type", "veth", "peer", "name", "wire", "netns", HOSTS[1])
    for host, address in zip(HOSTS, ADDRESSES, strict=True):
        ip("-netns", host, "address", "add", f"{address}/24", "dev", "wire")
        ip("-netns", host, "link", "set", "dev", "lo", "up")
        ip("-netns", host, "link", "set", "dev", "wire", "up")


def set_link(state):
    ip("-netns", HOSTS[1], "link", "set", "dev", "wire", state)


def start(rank, script, *settings, **streams):
    """Sets the variables that torchrun would. Its agents would talk over the link too, and outlive the ranks."""
    barrier = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "wire"}
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = ["ip", "netns", "exec", HOSTS[rank], sys.executable, script, *settings]
    return subprocess.Popen(command, env=os.environ | barrier | place, text=True, **streams)


def train(checkpoint, cut_after=None):
    """Returns the loss of each step, and the ranks' `PeerError`s."""
    losses, script = {}, Path(__file__).with_name("two_hosts.py")
    job = script, f"--steps={STEPS}", f"--timeout={TIMEOUT}", f"--checkpoint={checkpoint}"
    with tempfile.TemporaryFile("a+") as errors, contextlib.ExitStack() as cleanup:
        ranks = [cleanup.enter_context(start(rank, *job, stdout=subprocess.PIPE, stderr=errors)) for rank in range(2)]
        for process in ranks:
            cleanup.callback(process.kill)
        for line in ranks[0].stdout:
            if found := re.fullmatch(r"step +(\d+) +loss (\S+)\n", line):
                losses[int(found[1])] = found[2]
                if int(found[1]) == cut_after:
                    set_link("down")
        has_failed = any(process.wait(2 * TIMEOUT) for process in ranks[::-1])
        errors.seek(0)
        text = errors.read()
    if has_failed and cut_after is None:
        sys.exit(f"The run failed:\n{text}")
    return losses, sorted(re.findall("PeerError on rank.*", text))


def main(folder):
    expected, _ = train(folder / "unbroken.pt")
    print(f"Unbroken: {len(expected)} steps, last loss {expected[STEPS]}")

    before, errors = train(folder / "broken.pt", CUT_AFTER)
    print(f"With the link cut: {len(before)} steps", *errors, sep="\n  ")
    if len(errors) != len(HOSTS):
        sys.exit("Not every rank raised PeerError.")

    set_link("up")
    after, _ = train(folder / "broken.pt")
    print(f"Resumed: steps {min(after)} to {max(after)}, last loss {after[STEPS]}")
    if min(after) == 1 or before | after != expected:
        sys.exit("The resumed run differs from the unbroken one.")
    print("The losses equal those of the unbroken run.")


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as cleanup:
        try:
            make_hosts(cleanup)
        except (OSError, subprocess.CalledProcessError):
            advice = "Run as root." if shutil.which("ip") else "Install iproute2."
            print("Skipped: cannot make network namespaces.", advice)
            sys.exit(SKIPPED)
        yield


if __name__ == "__main__":
    with two_hosts(), tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
