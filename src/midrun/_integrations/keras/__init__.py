"""What `midrun.keras` offers: the callback, the data feed of `fit`, and loading a model by itself."""
