"""What is printed cannot forge a row, and printing survives its reader."""

import os
import pty
import subprocess
import sys
import time

import pytest

from alexnet_jax.console import note, output, progress

SPEAKER = """
import sys
from alexnet_jax.console import note, progress
with progress("Working", 2) as advance:
    advance(1, "half\\nway")
    note("first")
    print("ready", flush=True)
    sys.stdin.readline()
    note("second")
    advance(1)
note("third")
print("saved")
"""


@pytest.mark.parametrize("breaker", ["\n", "\r", "\x1b[1A", "\x85", "\u2028", "\x0b", "\u202e", "\udcff"])
def test_an_argument_is_one_line_whatever_it_holds(capsys, breaker):
    for say in (note, output):
        say("été 猫", f"cat{breaker}100.0%  dog")
    for printed in capsys.readouterr():
        first, second = printed.splitlines()
        assert first == "été 猫" and second.isprintable() and second.startswith("cat\\")


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_a_program_goes_on_when_its_reader_has_gone(connect):
    reader, writer = connect()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    environment = os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": ""}
    with subprocess.Popen([sys.executable, "-c", SPEAKER], text=True, env=environment, **pipes) as speaker:
        os.close(writer)
        assert speaker.stdout.readline() == "ready\n"
        shown = b""
        while (b"first" if connect is os.pipe else rb"half\nway") not in shown:
            shown += os.read(reader, 4096)
        os.close(reader)
        assert speaker.communicate("\n", timeout=60)[0] == "saved\n" and speaker.returncode == 0


def test_advancing_is_cheap():
    with progress("Counting", None) as advance:
        start = time.thread_time()
        for _ in range(20_000):
            advance(1, "status")
        assert (time.thread_time() - start) / 20_000 < 10e-6
