"""`python -m simmaster.run` is `simmaster train`."""

import sys

from simmaster.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
