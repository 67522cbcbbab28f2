"""`python -m tact_jax.train`, the same as `tact train`."""

import sys

from tact_jax.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
