"""`midrun.lightning.Checkpoint`.

`callback.py` hands each `fit` to `fit.py`, which saves and resumes it between the turns of Lightning's own loops.
`data.py` has the loaders, `contents.py` what a `.ckpt` file would hold, and `logged.py` the running `self.log` values.
"""
