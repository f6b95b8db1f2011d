"""`python -m torchattn_ops` is the `torchattn-ops` command."""

import sys

from torchattn_ops.cli import main

if __name__ == "__main__":
    sys.exit(main())
