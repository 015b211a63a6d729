"""One process of `--processes N`."""

import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from pathlib import Path

from alexnet_jax.config import Config, override, parse
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic
from alexnet_jax.training.processes import STOPPED
from alexnet_jax.training.signals import Stopped


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to save
    orders = json.loads(sys.stdin.readline())
    threading.Thread(target=_follow_the_launcher, daemon=True).start()
    config = override(parse(Config, orders["config"]), {"mesh.cpu_devices": 1})

    def answer(**fields: object) -> None:
        with atomic(Path(orders["answer"])) as scratch:
            scratch.write_text(json.dumps(fields))

    from alexnet_jax.parallel.cluster import join_local

    try:
        join_local(orders["port"], orders["index"], config.processes, use_gpus=not config.fake_devices)
        answer(result=pkgutil.resolve_name(orders["task"])(config))
    except Stopped:
        sys.exit(STOPPED)
    except (UserError, OSError) as error:
        answer(error=str(error))
        os._exit(1)  # a normal exit would wait for the others
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _follow_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
