"""`python -m tests.rehearsal MODULE [ARGUMENT ...]` rehearses `python -m MODULE [ARGUMENT ...]`."""

import runpy
import sys

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
