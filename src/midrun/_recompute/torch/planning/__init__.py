"""Choosing what to recompute, so that a step fits a memory budget.

`planner.py` runs the stages: find the model's `blocks`; `measure` one step, which gives a `trace` of each block's
operations and a `timeline` of memory; list each block's `choices` and work out their memory and time; and `solve`.
`target.py` applies the result. A block is recomputed whole as a region, or in part by `op_replay`.
The model's `loss` has choices of its own, in `loss_choices`.
"""
