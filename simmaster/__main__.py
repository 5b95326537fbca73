"""`python -m simmaster` is the `simmaster` command."""

import sys

from simmaster.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
