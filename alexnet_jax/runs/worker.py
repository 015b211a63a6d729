"""One process of `--processes N`."""

import json
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

from alexnet_jax.config import override
from alexnet_jax.errors import Diverged, UserError
from alexnet_jax.files import atomic
from alexnet_jax.parallel.cluster import join_local, leave_soon
from alexnet_jax.runs.processes import STOPPED, Orders
from alexnet_jax.training.signals import Stopped


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to save
    orders: Orders = pickle.load(sys.stdin.buffer)
    sys.path[:] = orders.path
    # The user's callbacks may print. Gloo's own greetings, written from C, would spoil a command's JSON.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=_follow_the_launcher, daemon=True).start()

    def answer(**fields: object) -> None:
        with atomic(Path(orders.answer)) as scratch:
            scratch.write_text(json.dumps(fields))

    try:
        join_local(orders.port, orders.index, orders.count, use_gpus=orders.use_gpus)
        task, config = pickle.loads(orders.work)  # only now, since the user's objects may hold JAX's arrays
        answer(result=task(override(config, {"mesh.cpu_devices": 1})))
    except Stopped:
        leave_soon(STOPPED)
        sys.exit(STOPPED)
    except (UserError, OSError) as error:
        answer(error=str(error), diverged=isinstance(error, Diverged))
        os._exit(1)  # a normal exit would wait for the others
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _follow_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
