"""`python -m migx` is the `migx` command."""

import sys

from migx.cli import main

sys.exit(main())
