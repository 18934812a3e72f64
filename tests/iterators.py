"""Grain pipelines, and wrappers like those of MaxText."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grain
import numpy as np
from absl import flags
from grain.experimental import ElasticIterator, InterleaveIterDataset

import midrun

# Grain's worker processes read flags.
flags.FLAGS.mark_as_parsed()

SIZE = 96


def shard(index, count):
    return grain.MapDataset.range(SIZE).shuffle(1)[index::count].batch(2).to_iter_dataset()


def files():
    sources = [grain.MapDataset.range(12 * n, 12 * n + 12).to_iter_dataset() for n in range(SIZE // 12)]
    return InterleaveIterDataset(sources, cycle_length=2)


def data_loader(index, count):
    options = grain.sharding.ShardOptions(index, count)
    sampler = grain.samplers.IndexSampler(SIZE, options, shuffle=True, num_epochs=1, seed=1)
    return iter(grain.DataLoader(data_source=grain.sources.RangeDataSource(0, SIZE, 1), sampler=sampler))


def elastic(dataset, index, count):
    return ElasticIterator(dataset, 4, grain.sharding.ShardOptions(index, count))


class OnHost:
    def __init__(self, iterator):
        self.local_iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.local_iterator)


# Each makes shard `index` of `count`.
LOCAL = {
    "standard": lambda index, count: iter(shard(index, count)),
    "processes": lambda index, count: iter(shard(index, count).mp_prefetch(grain.MultiprocessingOptions(1))),
    "data loader": data_loader,
    "wrapped": lambda index, count: OnHost(iter(shard(index, count))),
    "elastic": lambda index, count: OnHost(elastic(grain.MapDataset.range(SIZE).shuffle(1), index, count)),
    "elastic files": lambda index, count: elastic(files(), index, count),
}


def flat(batches):
    return [int(n) for batch in batches for n in np.ravel(batch)]


def take(iterator, count):
    return flat(next(iterator) for _ in range(count))


class Worker:
    """Lives where the data is, and files its position there."""

    def __init__(self, root, index, count):
        self.root, self.index, self.iterator = root, index, iter(shard(index, count))

    def get_next(self, like):
        import jax

        return jax.device_put(np.int32(next(self.iterator)), like.sharding)

    def file(self, step):
        return Path(f"{self.root}.{int(step)}.{self.index}")

    def save_state(self, step):
        self.file(step).write_text(json.dumps(self.iterator.get_state()))
        return step

    def restore_state(self, step):
        self.iterator.set_state(json.loads(self.file(step).read_text()))
        return step


class Colocated(OnHost):
    def __init__(self, root, index, count):
        import jax
        from jax.experimental import colocated_python

        mesh = colocated_python.colocated_cpu_devices(jax.sharding.Mesh(jax.local_devices(), "x"))
        self.put = lambda value: jax.device_put(np.int32(value), jax.NamedSharding(mesh, jax.P()))
        super().__init__(colocated_python.colocated_python_class(Worker)(str(root), index, count))

    def __next__(self):
        return np.asarray(self.local_iterator.get_next(self.put([0, 0])))

    def save_state(self, step):
        return self.local_iterator.save_state(self.put(step))

    def restore_state(self, step):
        return self.local_iterator.restore_state(self.put(step))


class Slow(OnHost):
    """Its calls are carried out in order, on another thread, and a save takes a while."""

    def __init__(self, root, index, count):
        super().__init__(Worker(root, index, count))
        self.queue = ThreadPoolExecutor(1)

    def __next__(self):
        return self.queue.submit(next, self.local_iterator.iterator).result()

    def save_state(self, step):
        self.queue.submit(time.sleep, 0.3)
        return self.queue.submit(self.local_iterator.save_state, step)

    def restore_state(self, step):
        return self.queue.submit(self.local_iterator.restore_state, step)


def plain_orbax(folder):
    from orbax.checkpoint import v1

    def save(step, iterator, factor=-1, **options):
        v1.save_checkpointables(f"{folder}/{step}", {"iter": midrun.grain.for_save(step, iterator, factor, **options)})

    def load(step, iterator, factor=-1, **options):
        manager = type("Manager", (), {"directory": Path(folder)})
        wanted = midrun.grain.for_restore(manager, step, iterator, factor, **options)
        v1.load_checkpointables(f"{folder}/{step}", {"iter": wanted})
        return iterator

    return save, load


def orbax_checkpointer(folder):
    from orbax.checkpoint import v1

    def save(step, iterator, factor=-1, **options):
        with v1.training.Checkpointer(folder) as manager:
            manager.save_checkpointables(step, {"iter": midrun.grain.for_save(step, iterator, factor, **options)})

    def load(step, iterator, factor=-1, **options):
        with v1.training.Checkpointer(folder) as manager:
            wanted = midrun.grain.for_restore(manager, step, iterator, factor, **options)
            manager.load_checkpointables(step, {"iter": wanted})
        return iterator

    return save, load


def in_the_state(folder):
    def state(iterator, factor, options):
        wrap = midrun.grain.GrainCheckpointable
        return {"data": iterator if factor <= 1 else wrap(iterator, expansion_factor_real_data=factor, **options)}

    def save(step, iterator, factor=-1, **options):
        with midrun.Checkpointer(f"{folder}/{step}") as ckpt:
            ckpt.save(step, state(iterator, factor, options))

    def load(step, iterator, factor=-1, **options):
        midrun.load(f"{folder}/{step}", state(iterator, factor, options))
        return iterator

    return save, load


WAYS = {"orbax": plain_orbax, "checkpointer": orbax_checkpointer, "state": in_the_state}
