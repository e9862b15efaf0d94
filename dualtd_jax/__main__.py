"""`python -m dualtd_jax` is the `dualtd` command."""

import sys

from dualtd_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
