"""Two CPU ranks, each in a network namespace of its own, over a shaped link: fxplace against DDP, FSDP2 and pipelining.

Needs Linux, iproute2 and root.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from compare import measure, show
from workloads import WORKLOADS, build

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from cut_the_link import HOSTS, start, two_hosts


def run_rank(arguments):
    dist.init_process_group("gloo", timeout=timedelta(hours=1))
    for name in arguments.workloads:
        result = measure(name, ["ddp", "fsdp", "pipelining", "ranks"], arguments.rounds)
        if dist.get_rank() == 0:
            show(name, result)
            print(result["plans"]["ranks"], flush=True)
    dist.destroy_process_group()


def run_at(rate):
    print(f"\nAt {rate}/s each way", flush=True)
    shaping = ["root", "tbf", "rate", rate, "burst", "1mb", "latency", "50ms"]
    for host in HOSTS:
        subprocess.run(["tc", "-netns", host, "qdisc", "replace", "dev", "wire", *shaping], check=True)
    with tempfile.TemporaryDirectory() as os.environ["FXPLACE_CACHE"]:  # The link is measured afresh.
        ranks = [start(rank, __file__, *sys.argv[1:]) for rank in range(2)]
        if max(abs(process.wait()) for process in ranks):
            sys.exit("A rank failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["mlp", "distilgpt2"])
    parser.add_argument("--rates", nargs="+", default=["1gbit", "100mbit"], help="as `tc` spells them")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(arguments)
        return
    for name in arguments.workloads:
        build(name)  # The namespaces reach no network, so models are downloaded here.
    os.environ["HF_HUB_OFFLINE"] = "1"
    with two_hosts():
        for rate in arguments.rates:
            run_at(rate)


if __name__ == "__main__":
    main()
