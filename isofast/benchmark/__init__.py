"""isofast beside stock PyTorch on this machine, for `isofast doctor --benchmark` and for bench/."""
