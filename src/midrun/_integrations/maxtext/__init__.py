"""What `midrun.grain` offers: Grain iterators as Orbax checkpointables, in MaxText's files."""
