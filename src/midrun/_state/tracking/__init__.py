"""Noticing what training changes besides what the state shows: attributes, structure and settings.

A `state_dict` leaves out much that decides how training goes on: a counter in a module, a layer that was unfrozen, a
helper's running mean. At `resume`, a `Checkpointer` remembers all that it can reach from the state's objects. At each
save, what has changed since is saved with the checkpoint if it is plain data, and otherwise the user is warned.

    tracker.py          the `Checkpointer`'s entry point, and the list of what is added to a checkpoint
    resumption.py       putting that back at a resume
    attributes.py       the changed attributes of a whole state
    tracked_object.py   for one object of the state: which changes are saved, and which are warned of
    detector.py         for one object of the state: finding the changes quickly
    saved_objects.py    what the state saves anyway
    gradients.py        `requires_grad`, and gradients that no optimizer saves
    modes.py            whether `train()` or `eval()` is state
    settings.py         hyperparameters that were edited in the script between two starts
    rerun.py            code at the top of an epoch that a resume runs a second time
    compat.py           which attributes are a library's own business

Where this falls short: it sees only what attributes and containers lead to. Globals, variables of closures and the
insides of compiled objects are invisible, and so is anything that changed before `resume`.
"""
