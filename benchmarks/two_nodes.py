"""A real Slurm of two nodes on this machine, for benchmarks/slurm.py.

Everything lives in namespaces that end with the script: its processes, its mounts, and a network that leads nowhere.
Each node has its own host name, address and cache folder, and four GPUs that are only names for Slurm to hand out.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

HOSTS = {"head": "10.77.0.1", "node1": "10.77.0.2", "node2": "10.77.0.3"}
NODES = "node1", "node2"
SETTINGS = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmctldPidFile={folder}/head.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node[1-2] CPUs=32 Gres=gpu:4
PartitionName=plain Nodes=ALL PriorityTier=1 Default=YES
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def enter_namespaces() -> None:
    """Start this script again as the first process of new namespaces. When it ends, the kernel ends all the rest."""
    if os.getpid() != 1:
        unshare = "unshare", "--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])


def shell(script: str) -> str:
    done = subprocess.run(["bash", "-euc", script], capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stderr}"
    return done.stdout.strip()


def wait_until(condition: Callable[[], object], what: str, seconds: float = 240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.5)


def start_slurm(folder: Path) -> None:
    """A node's ALEXNET_CACHE can be read from outside as `folder`/cache-NODE."""
    os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), ALEXNET_CACHE=str(folder / "cache"))
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in HOSTS.items()))
    shell(f"""
        cd {folder}
        mkdir state cache
        for gpu in 0 1 2 3; do ln -s /dev/null gpu$gpu; done
        mount -t tmpfs none /run
        mount --bind hosts /etc/hosts
        hostname head
        ip link set lo up
        ip link add switch up type bridge
        ip address add {HOSTS["head"]}/24 dev switch
        slurmctld -D > head.log 2>&1 &
    """)
    for node in NODES:
        shell(f"""
            cd {folder}
            mkdir -m 700 cache-{node} spool-{node}
            ip netns add {node}
            ip link add {node} up master switch type veth peer name eth0 netns {node}
            ip netns exec {node} unshare --uts bash -euc '
                hostname {node}
                mount --bind cache-{node} cache
                ip link set lo up
                ip link set eth0 up
                ip address add {HOSTS[node]}/24 dev eth0
                exec slurmd -D
            ' > {node}.log 2>&1 &
        """)
    wait_until(lambda: shell("sinfo --noheader --partition plain --format %t") == "idle", "both nodes", 60)
