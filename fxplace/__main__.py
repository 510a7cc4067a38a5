"""`python -m fxplace`: a self-test for this machine's devices."""

import sys

from fxplace.compare.self_test import main

sys.exit(main(sys.argv[1:]))
