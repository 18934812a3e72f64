"""Starting the processes of a job on loopback, for the tests and the benchmark."""

import atexit
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from bench.seaweed import free_port

_QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(count, *arguments, options=()):
    """The command, and its environment."""
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "--local-addr", "127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1", "--nproc-per-node", str(count)]
    return [*launcher, *address, *options, *map(str, arguments)], os.environ | _QUIET


def side_by_side(count, *arguments, timeout=300):
    """Each process's status and output. Unlike with torchrun, one may outlive another."""
    job = _QUIET | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    with ExitStack() as stack:
        started = []
        for rank in range(count):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command, environment = [sys.executable, *map(str, arguments)], os.environ | job | {"RANK": str(rank)}
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.callback(process.kill)
            started.append((process, log))
        return [(process.wait(timeout), log.seek(0) or log.read()) for process, log in started]


def leave_torch():
    """The last call of a job that passed. Python then joins its threads, but skips its teardown.

    Gloo's threads outlive their group while a mesh holds it, and now and then abort a process that is tearing down.
    """
    import torch.distributed as dist

    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    atexit.register(os._exit, 0)


def join_jax(devices):
    """Join the job that `side_by_side` started, and return the rank."""
    import jax

    rank, address = int(os.environ["RANK"]), f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        int(os.environ["WORLD_SIZE"]),
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    return rank
