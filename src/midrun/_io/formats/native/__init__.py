"""midrun's own format. docs/format.md is the specification."""
