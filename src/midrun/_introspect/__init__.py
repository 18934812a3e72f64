"""Looking inside other people's objects: what they hold, whether that has changed, and putting it back.

Saving, data loading and recompute all build on this. It imports no framework.
"""
