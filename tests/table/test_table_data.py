"""Other people's datasets, samplers and loaders."""

import itertools
import random

import datasets
import grain
import numpy as np
import pandas as pd
import pytest
import webdataset as wds
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler
from exactness import assert_resumes, rows, seeded
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

import midrun

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("ignore::UserWarning", "error:midrun", "ignore:midrun. the state_dict of"),
]

N = 12
WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(4):
        with wds.TarWriter(f"{folder}/{shard}.tar") as writer:
            for n in range(shard * 3, shard * 3 + 3):
                writer.write({"__key__": str(n), "cls": n})
    return f"{folder}/{{0..3}}.tar"


def web(shards, **options):
    dataset = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1, empty_check=False)
    return DataLoader(dataset.compose(wds.detshuffle(5, seed=1)).decode().to_tuple("cls"), 3, **options)


def web_pipeline(shards):
    stages = [wds.SimpleShardList(shards, seed=3), wds.tarfile_to_samples(), wds.detshuffle(4), wds.decode()]
    return DataLoader(wds.DataPipeline(*stages, wds.to_tuple("cls"), wds.batched(3)), None)


def table():
    return datasets.Dataset.from_dict({"n": range(N)})


def stream():
    return table().to_iterable_dataset(num_shards=4)


class Frame(data.IterableDataset):
    def __init__(self):
        self.frame, self.rng = pd.DataFrame({"n": range(N)}), np.random.default_rng(0)

    def __iter__(self):
        return iter(self.frame.sample(frac=1, random_state=self.rng)["n"].tolist())


class Mixed(data.IterableDataset):
    def __init__(self):
        self.rngs = [random.Random(0), random.Random(1)]

    def __iter__(self):
        return (rng.randrange(100) for rng in self.rngs * 6)


def batches(sampler):
    return DataLoader(range(N), 3, sampler=sampler)


LENGTHS = [n % 5 for n in range(N)]
# Those whose order does not come from the global generators, and so is the bare loader's.
SEEDED = {
    "webdataset": web,
    "webdataset, workers": lambda shards: web(shards, **WORKERS),
    "webdataset, persistent": lambda shards: web(shards, **PERSISTENT),
    "webdataset, pipeline": web_pipeline,
    "datasets, stream": lambda _: DataLoader(stream().filter(lambda row: row["n"] != 5), 3, **WORKERS),
    "datasets, shuffled stream": lambda _: DataLoader(stream().shuffle(1, buffer_size=4), 3),
    "datasets, interleaved": lambda _: DataLoader(datasets.interleave_datasets([stream(), stream()], [0.3, 0.7], 1), 5),
    "pandas": lambda _: DataLoader(Frame(), 3),
    "torch, chained": lambda _: DataLoader(data.ChainDataset([Frame(), Mixed()]), 5),
    "accelerate, sampler": lambda _: batches(SeedableRandomSampler(range(N), data_seed=3)),
    "accelerate, stream": lambda _: DataLoader(IterableDatasetShard(Mixed(), 2, num_processes=2), 2),
    "transformers, distributed": lambda _: batches(DistributedLengthGroupedSampler(2, None, 1, 0, lengths=LENGTHS)),
}
LOADERS = SEEDED | {
    "datasets": lambda _: DataLoader(table().with_format("torch"), 3, shuffle=True, **WORKERS),
    "datasets, transform": lambda _: DataLoader(
        table().with_transform(lambda rows: {"n": np.add(rows["n"], random.random())}), 3
    ),
    "torch, concatenated": lambda _: DataLoader(data.ConcatDataset(data.random_split(range(N), [5, 7])), 3, True),
    "torchdata": lambda _: StatefulDataLoader(range(N), 3, shuffle=True, **WORKERS),
    "transformers, sampler": lambda _: batches(LengthGroupedSampler(2, lengths=LENGTHS)),
    "accelerate, batches": lambda _: DataLoader(
        range(N), batch_sampler=BatchSamplerShard(data.BatchSampler(data.RandomSampler(range(N)), 2, False), 2, 1)
    ),
    "lightning": lambda _: batches(DistributedSamplerWrapper(data.RandomSampler(range(N)), num_replicas=1, rank=0)),
}
QUICK = [
    "webdataset",
    "webdataset, persistent",
    "datasets, interleaved",
    "pandas",
    "torch, chained",
    "accelerate, sampler",
]


def plainly(batch):
    return repr(batch)


def endless(loader):
    batches = (plainly(batch) for _ in itertools.count() for batch in loader)
    return {"data": loader}, lambda *_: next(batches)


@pytest.mark.parametrize("name", rows(LOADERS, [*QUICK, "datasets", "torchdata", "lightning"]))
def test_loader(path, name, shards):
    assert_resumes(path, lambda: endless(midrun.resumable(LOADERS[name](shards))), stops=(1, 4, 6, 9, 14))


@pytest.mark.parametrize("name", rows(SEEDED, QUICK))
def test_an_unbroken_run_is_the_bare_loaders(name, shards):
    bare, loader = seeded(lambda: SEEDED[name](shards)), seeded(lambda: midrun.resumable(SEEDED[name](shards)))
    for epoch in range(3):
        for part in (bare.sampler, bare.dataset):
            getattr(part, "set_epoch", int)(epoch)
        assert list(map(plainly, loader)) == list(map(plainly, bare))


def test_grain(path):
    def build():
        source = grain.MapDataset.range(N).seed(1).shuffle().repeat().random_map(lambda n, rng: n + rng.random())
        return {"data": iter(source.to_iter_dataset().batch(3))}, lambda state, _: next(state["data"])

    assert_resumes(path, build)


def test_torchdata_nodes(path):
    def build():
        sampler = data.DistributedSampler(range(N), 1, 0)
        return endless(nodes.Loader(nodes.Batcher(nodes.SamplerWrapper(sampler), 5)))

    assert_resumes(path, build)
