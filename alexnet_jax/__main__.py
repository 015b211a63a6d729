import sys

from alexnet_jax.cli.main import main

sys.exit(main())
