"""`python -m isofast`, for launchers such as `torchrun -m` and `accelerate launch -m`."""

from isofast.cli import main

raise SystemExit(main())
