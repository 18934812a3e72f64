"""Starts the ranks of a job as forks, so that a test with many starts imports its libraries once."""

import gc
import multiprocessing.connection
import os
import warnings

import torch

from bench.seaweed import free_port


def rank_main(rank, size, port, function, *args):
    if size > 1:
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
        os.environ.update(zip(names, map(str, [rank, rank, size, size, "127.0.0.1", port]), strict=True))
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "midrun")
    function(rank, *args)


def start(size, function, *args):
    """The ranks' exit codes. When one fails, the others are killed, as by a launcher."""
    gc.freeze()  # or each rank's collections would copy the whole heap
    fork, port = multiprocessing.get_context("fork"), free_port()
    ranks = [fork.Process(target=rank_main, args=(rank, size, port, function, *args)) for rank in range(size)]
    for each in ranks:
        each.start()
    while waiting := [each.sentinel for each in ranks if each.exitcode is None]:
        multiprocessing.connection.wait(waiting, 1)
        for each in ranks if any(each.exitcode for each in ranks) else ():
            each.kill()
    return {each.exitcode for each in ranks}
