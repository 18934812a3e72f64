"""What is on disk, as pure data: no I/O and no framework. docs/format.md is the specification."""
