"""How much of the gradients' reduction backward hides, over a link that is as slow as backward.

Two ranks run in network namespaces of their own, which needs root, `ip` and `tc`.
"""

import contextlib
import json
import os
import statistics
import subprocess
from collections.abc import Iterator

from step_runs import ROUNDS, gpt2_config, step_command

SIZES = {"layers": 12, "width": 384, "heads": 6, "vocab": 2048, "seq": 128}
GRADIENT_BITS = 32 * SIZES["width"] * (12 * SIZES["layers"] * SIZES["width"] + 2 * SIZES["vocab"])
HOSTS = [f"rankwise-{os.getpid()}-{i}" for i in (1, 2)]


def shell(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for host in HOSTS:
            shell(f"ip netns add {host}")
            stack.callback(shell, f"ip netns delete {host}")
        shell(f"ip -n {HOSTS[0]} link add cable type veth peer name cable netns {HOSTS[1]}")
        for number, host in enumerate(HOSTS, 1):
            shell(f"ip -n {host} address add 10.77.0.{number}/24 dev cable")
            for device in ("cable", "lo"):
                shell(f"ip -n {host} link set {device} up")
        yield


@contextlib.contextmanager
def limited_to(bits_per_s: float) -> Iterator[None]:
    for host in HOSTS:
        shell(
            f"tc -n {host} qdisc add dev cable root tbf rate {bits_per_s:.0f} burst 1mb latency 1s"
        )
    yield
    for host in HOSTS:
        shell(f"tc -n {host} qdisc delete dev cable root")


def run(overlaps: bool) -> dict[str, float]:
    command = step_command(gpt2_config(SIZES), "dp=2", 8, SIZES["seq"], 5, overlaps=overlaps)
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    job |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *command],
            env=os.environ | job | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, host in enumerate(HOSTS)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    return dict(json.loads(outputs[0]))


def main() -> None:
    print("seconds: backward, a step on a free link, on the slow one, and there with overlap")
    shares = []
    with two_hosts():
        for _ in range(ROUNDS):
            free = run(False)
            with limited_to(GRADIENT_BITS / free["backward_s"]):
                after, during = (run(overlaps)["step_s"] for overlaps in (False, True))
            shares.append((after - during) / (after - free["step_s"]))
            print(f"{free['backward_s']:.2f} {free['step_s']:.2f} {after:.2f} {during:.2f}")
    print(f"hidden: {statistics.median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})")


if __name__ == "__main__":
    main()
