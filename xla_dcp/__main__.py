"""`python -m xla_dcp`, which is the `xla-dcp` command."""

import sys

from xla_dcp.cli import main

if __name__ == "__main__":
    sys.exit(main())
