"""Other tools' checkpoints: read behind the same interface as midrun's own, and written for export."""
