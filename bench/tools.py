"""Each contender. A peer is here twice: at its defaults, and "tuned" to the fastest settings that it documents.

`save` returns when training could go on, `finish` when the tool is done, and `load` gives the restored arrays.
The caller then syncs the files of those tools that do not.
"""

import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import boto3
import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch_checkpointing as tc
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import midrun


class Tool:
    framework = "torch"

    def __init__(self, state, target):
        self.state, self.target = state, target

    def finish(self):
        pass

    def close(self):
        pass

    def fill(self, loaded):
        for name, tensor in self.target.items():
            tensor.copy_(loaded[name])
        return self.target


class Limit(Tool):
    """One memcpy of one buffer; direct I/O of that buffer; no checksum. Warm reads go through the cache."""

    name, framework = "raw limit", None

    def __init__(self, state, target):
        self.size = sum(tensor.nbytes for tensor in state.values()) // 4096 * 4096
        self.source, self.buffer = self.allocate(), self.allocate()
        np.random.default_rng(0).standard_normal(out=self.source.view(np.float32), dtype=np.float32)
        self.cached = False

    def allocate(self):
        memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)

    def save(self, folder):
        self.folder = folder
        np.copyto(self.buffer, self.source)

    def finish(self):
        self.folder.mkdir()
        descriptor = os.open(self.folder / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, self.size)
        self.each_chunk(lambda chunk, offset: os.pwrite(descriptor, chunk, offset), 2 << 20)
        os.fsync(descriptor)
        os.close(descriptor)

    def load(self, folder):
        descriptor = os.open(folder / "raw", os.O_RDONLY | (0 if self.cached else os.O_DIRECT))
        self.each_chunk(lambda chunk, offset: os.preadv(descriptor, [chunk], offset), 8 << 20)
        os.close(descriptor)

    def each_chunk(self, transfer, size):
        with ThreadPoolExecutor(8) as pool:
            offsets = range(0, self.size, size)
            assert sum(pool.map(lambda at: transfer(self.buffer[at : at + size], at), offsets)) == self.size


class FreshLimit(Limit):
    """The same, but reading into new memory, as a restore of JAX's immutable arrays must."""

    name = "raw limit, new memory"

    def load(self, folder):
        kept, self.buffer = self.buffer, self.allocate()
        super().load(folder)
        fresh, self.buffer = self.buffer, kept
        return fresh


class Midrun(Tool):
    name = "midrun Checkpointer"
    checkpointer, step = None, 0

    def save(self, folder):
        self.checkpointer = self.checkpointer or midrun.Checkpointer(folder)
        self.step += 1
        self.checkpointer.save(self.step, self.state)

    def finish(self):
        self.checkpointer.wait()

    def load(self, folder):
        return midrun.load(folder, dict(self.target))

    def close(self):
        self.checkpointer.close()


class MidrunSave(Tool):
    name, load = "midrun.save", Midrun.load

    def save(self, folder):
        midrun.save(folder, self.state)


class Safetensors(Tool):
    name, library, backend = "safetensors", safetensors.torch, "mmap"

    def save(self, folder):
        folder.mkdir()
        self.library.save_file(self.state, folder / "state")

    def load(self, folder):
        return self.fill(self.library.load_file(folder / "state", backend=self.backend))


class SafetensorsPread(Safetensors):
    name, backend = "safetensors, pread", "pread"


class SafetensorsInBucket(Tool):
    """Through a file on a RAM disk, which boto3 moves in parallel parts."""

    name = "safetensors and boto3"

    def __init__(self, state, target):
        super().__init__(state, target)
        self.client, self.scratch = boto3.client("s3"), tempfile.TemporaryDirectory(dir="/dev/shm")
        self.file = f"{self.scratch.name}/state"

    def save(self, folder):
        self.place = f"{folder}/state".split("/", 3)[2:]
        safetensors.torch.save_file(self.state, self.file)

    def finish(self):
        self.client.upload_file(self.file, *self.place)

    def load(self, folder):
        self.client.download_file(*self.place, self.file)
        return self.fill(safetensors.torch.load_file(self.file))

    def close(self):
        self.scratch.cleanup()


class TorchSave(Tool):
    name = "torch.save"

    def save(self, folder):
        folder.mkdir()
        torch.save(self.state, folder / "state")

    def load(self, folder):
        return self.fill(torch.load(folder / "state"))


class TorchSaveTuned(TorchSave):
    """No CRC, and mapped into memory."""

    name = "torch.save, tuned"

    def save(self, folder):
        torch.serialization.set_crc32_options(False)
        super().save(folder)
        torch.serialization.set_crc32_options(True)

    def load(self, folder):
        return self.fill(torch.load(folder / "state", mmap=True))


class Dcp(Tool):
    name, distributed = "DCP", False

    def save(self, folder):
        self.future = dcp.async_save(self.state, checkpoint_id=folder, no_dist=not self.distributed)

    def finish(self):
        self.future.result()

    def load(self, folder):
        dcp.load(self.target, checkpoint_id=folder, storage_reader=self.reader(folder), no_dist=not self.distributed)
        return self.target

    def reader(self, folder):
        return None


class DcpTuned(Dcp):
    """A kept stager, and two threads that write."""

    name, stager = "DCP, tuned", None

    def save(self, folder):
        options = StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        self.stager = self.stager or DefaultStager(options)
        self.future = dcp.async_save(
            self.state, storage_writer=self.writer(folder), async_stager=self.stager, no_dist=not self.distributed
        )

    def writer(self, folder):
        return dcp.FileSystemWriter(folder, thread_count=2)


class DcpTunedInBucket(DcpTuned):
    """Through s3fs, which by default reads 50 MB ahead wherever it seeks."""

    def reader(self, folder):
        return FsspecReader(folder, default_block_size=1 << 20)

    def writer(self, folder):
        return FsspecWriter(folder, thread_count=4, sync_files=False)


class TorchCheckpointing(Tool):
    """Pinned memory needs CUDA, and its direct I/O fails on ext4."""

    name, manager = "torch-checkpointing", None

    def save(self, folder):
        if self.manager is None:
            # By default it holds descriptors for each tensor, and runs out of them with 10,000.
            torch.multiprocessing.set_sharing_strategy("file_system" if len(self.state) > 1000 else "file_descriptor")
            staging = tc.CheckpointStagerConfig(use_pinned_memory=False, use_non_blocking_copy=False)
            self.manager = tc.CheckpointManager.Config(
                save=tc.AsyncCheckpointSaverConfig(staging_config=staging),
                storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
            ).build()
        self.future = self.manager.save(str(folder), {"state": self.state})
        # The optimizer may step again once this lock is free.
        with self.manager.lock():
            pass

    def finish(self):
        self.future.result()

    def load(self, folder):
        return self.manager.load(str(folder), into={"state": self.target})["state"]

    def close(self):
        self.manager.close()


class MidrunJax(Midrun):
    name, framework = "midrun Checkpointer, JAX", "jax"

    def load(self, folder):
        return jax.block_until_ready(super().load(folder))


class SafetensorsJax(Safetensors):
    name, framework, library = "safetensors, JAX", "jax", safetensors.flax

    def save(self, folder):
        # It replaces the values of the dict that it is given.
        folder.mkdir()
        self.library.save_file(dict(self.state), folder / "state")

    def fill(self, loaded):
        return jax.block_until_ready(loaded)


class SafetensorsJaxPread(SafetensorsJax):
    name, backend = "safetensors, JAX, pread", "pread"


class Orbax(Tool):
    name, framework, checkpointer = "Orbax", "jax", None

    def save(self, folder):
        self.checkpointer = self.checkpointer or ocp.StandardCheckpointer()
        self.checkpointer.save(folder, self.state)

    def finish(self):
        self.checkpointer.wait_until_finished()

    def load(self, folder):
        return jax.block_until_ready(self.checkpointer.restore(folder, self.target))

    def close(self):
        self.checkpointer.close()


class OrbaxUncompressed(Orbax):
    name, use_ocdbt = "Orbax, uncompressed", True

    def save(self, folder):
        options = {"use_compression": False, "use_ocdbt": self.use_ocdbt}
        self.checkpointer = self.checkpointer or ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**options))
        self.checkpointer.save(folder, args=ocp.args.PyTreeSave(self.state))

    def load(self, folder):
        args = ocp.args.PyTreeRestore(self.target, ocp.checkpoint_utils.construct_restore_args(self.target))
        return jax.block_until_ready(self.checkpointer.restore(folder, args=args))


class OrbaxPlainFiles(OrbaxUncompressed):
    name, use_ocdbt = "Orbax, uncompressed, no OCDBT", False


TORCH_PEERS = [Safetensors, SafetensorsPread, TorchSave, TorchSaveTuned, Dcp, DcpTuned, TorchCheckpointing]
ORBAX = [Orbax, OrbaxUncompressed, OrbaxPlainFiles]
TOOLS = [Limit, Midrun, MidrunSave, *TORCH_PEERS, FreshLimit, MidrunJax, SafetensorsJax, SafetensorsJaxPread, *ORBAX]
