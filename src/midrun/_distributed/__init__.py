"""The processes of a job, which talk through the job's own key-value store and never through its collectives."""
