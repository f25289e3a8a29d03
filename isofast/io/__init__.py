"""Everything that isofast reads and writes. `files`, `runs` and `console` import no torch."""
