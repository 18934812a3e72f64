"""midrun beside its peers and the machine's limits. Run `make bench`; docs/performance.md has the method."""
