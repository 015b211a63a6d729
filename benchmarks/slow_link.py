"""Every layout, measured beside its prediction, between two processes that share 1 Gbit/s.

    python benchmarks/slow_link.py [--write]

It needs root and iproute2: the link is the loopback of a network namespace that lives as long as the measurement.
"""

import argparse
import json
import sys

from running import run
from tables import Table, machine

THROTTLED = 'ip link set lo up; tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms; exec "$0" "$@"'
PLAN = "plan --config imagenet_torchvision --devices 2 --processes 2 --batch-size 64 --measure --json"
LINK_GBYTES = 0.125 / 2  # both directions pass through the one queue

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="put the table into docs/layouts.md")
    headings = "Layout", "MB sent", "Predicted ms", "Measured ms", "Speed over `replicated`"
    table = Table("layouts.md", "slow link", headings, f"On {machine()}:", parser.parse_args().write)
    command = [sys.executable, "-m", "alexnet_jax", *PLAN.split(), "--link-gbytes", LINK_GBYTES]
    plans = json.loads(run(["unshare", "--net", "bash", "-euc", THROTTLED, *command]).output)
    replicated = next(plan["measured_seconds"] for plan in plans if plan["layout"] == "replicated")
    for plan in plans:
        times = (f"{1e3 * plan[f'{kind}_seconds']:,.0f}" for kind in ("predicted", "measured"))
        sent, gain = plan["bytes_sent_per_device"] / 1e6, replicated / plan["measured_seconds"]
        table.add(f"`{plan['layout']}`", f"{sent:.1f}", *times, f"{gain:.1f}×")
