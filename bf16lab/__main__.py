"""`python -m bf16lab` is the `bf16lab` command."""

import sys

from bf16lab.cli import main

sys.exit(main())
