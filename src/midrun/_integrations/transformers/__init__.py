"""Taking over the saving and resuming of transformers' `Trainer`.

`attach.py` checks a trainer and gives it the methods of `hooks.py`. Those only forward to a `Training` (`training.py`),
which lives for one call of `train`. `position.py` says where in the stock loop a run goes on, `model_files.py` makes a
step's folder loadable by `from_pretrained`, and `output_dir.py` is the `Checkpointer` for that kind of folder.
"""
