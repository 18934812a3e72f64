"""What sharing, overlap and the staging limit buy, beside the peers in the same run."""

import functools
import itertools
import os
import shutil
import statistics
import time
from pathlib import Path

import jax
import numpy as np
import optax
import torch
import transformers
from flax import nnx

import midrun
from bench import memory, tools, workloads
from bench.report import table
from examples.distilgpt2_to_nnx import GPT2
from midrun._io.storage import headroom


def measure(folder, rounds):
    rows = [
        *_overlapped(folder, rounds),
        *_in_training(folder, rounds),
        *_scaled(folder, rounds),
    ]
    return as_table(rows)


def as_table(rows):
    cells = [
        [text, f"at most {most:g}", f"{value:.3g}" + " **missed**" * bool(value > most), note]
        for text, most, value, note in rows
    ]
    return table(["Figure", "Target", "Measured", "From"], cells)


def _timed(work):
    """Seconds, CPU seconds, and bytes sent to the disk."""

    def now():
        with open("/proc/self/io") as counts:
            return np.array(
                [time.perf_counter(), time.process_time(), int(dict(map(str.split, counts))["write_bytes:"])]
            )

    os.sync()
    time.sleep(0.5)
    start = now()
    work()
    return now() - start


def _by_peer(peer, folder):
    peer.save(folder)
    _finish(peer, folder)


def _finish(peer, folder):
    peer.finish()
    for file in filter(os.path.isfile, folder.rglob("*")):
        with open(file, "rb") as handle:
            os.fsync(handle.fileno())


def shared(folder, rounds):
    """The rows for saves in which 1% has changed."""
    state = workloads.tensors("gpt2")
    changing = [state[f"model.h.{n}.attn.c_attn.weight"] for n in range(2)]  # 0.95%
    peers = [kind(state, None) for kind in (tools.Safetensors, tools.TorchSaveTuned, tools.DcpTuned)]
    samples = {name: [] for name in ("shared", "unstaged", *(peer.name for peer in peers))}
    with (
        midrun.Checkpointer(folder / "shared", keep=1, share_unchanged=True) as staged,
        midrun.Checkpointer(folder / "unstaged", keep=1, share_unchanged=True, staging_limit=0) as unstaged,
    ):
        for step in range(rounds + 2):
            for tensor in changing:
                tensor += 1
            for name, ckpt in (("shared", staged), ("unstaged", unstaged)):
                samples[name].append(_timed(lambda ckpt=ckpt, step=step: (ckpt.save(step, state), ckpt.wait())))
            for peer in peers:
                samples[peer.name].append(_timed(lambda peer=peer: _by_peer(peer, folder / "peer")))
                shutil.rmtree(folder / "peer")
    for peer in peers:
        peer.close()
    for name in ("shared", "unstaged"):
        assert workloads.equal(midrun.load(folder / name), state)
        shutil.rmtree(folder / name)
    (ours, _, sent), (lean, _, _), *theirs = (np.median(each[2:], axis=0) for each in samples.values())
    changed, best = sum(tensor.nbytes for tensor in changing), min(each[0] for each in theirs)
    yield (
        "Shared: bytes written beyond the first MB / bytes changed",
        1.1,
        (sent - 1e6) / changed,
        f"{sent / 1e6:.1f} MB",
    )
    yield "Shared: durable / best peer", 0.125, ours / best, f"{ours:.3f} s, {best:.3f} s"
    yield "The same with `staging_limit=0`", 0.125, lean / best, f"{lean:.3f} s, {best:.3f} s"


def _overlapped(folder, rounds):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    opt, tokens = torch.optim.AdamW(model.parameters()), torch.randint(50257, (1, 64))
    source, target = np.ones((2, 3 * 4 * model.num_parameters()), np.uint8)
    stalls, copies = [], []
    with midrun.Checkpointer(folder / "overlap", keep=1, overlap=True) as ckpt:
        for step in range(rounds + 1):
            model(tokens, labels=tokens).loss.backward()
            opt.step()
            opt.zero_grad()
            ckpt.wait()
            copies.append(_timed(lambda: np.copyto(target, source))[0])
            stalls.append(_timed(lambda step=step: ckpt.save(step, {"model": model, "opt": opt}))[0])
    shutil.rmtree(folder / "overlap")
    stall, copy = statistics.median(stalls[1:]), statistics.median(copies[1:])
    yield "Stall with overlap / one memcpy", 0.1, stall / copy, f"{stall:.3f} s, {copy:.3f} s"


def _torch_loop():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    opt, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(50257, (1, 128))

    def step():
        model(tokens, labels=tokens).loss.backward()
        opt.step()
        opt.zero_grad()

    def arrays():
        moments = ("exp_avg", "exp_avg_sq")
        slots = {f"{slot}.{name}": opt.state[each][slot] for name, each in model.named_parameters() for slot in moments}
        return {name: each.detach() for name, each in model.named_parameters()} | slots

    return step, arrays, lambda: {"model": model, "opt": opt}, (tools.DcpTuned, tools.TorchCheckpointing)


def _jax_loop():
    config = {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
    graph, weights = nnx.split(GPT2(config, nnx.Rngs(0)))
    optimizer, tokens = optax.adamw(1e-4), np.arange(129)[None]
    state = [weights, optimizer.init(weights)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights, slots):
        def loss(weights):
            logits = nnx.merge(graph, weights)(tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        changes, slots = optimizer.update(jax.grad(loss)(weights), slots, weights)
        return optax.apply_updates(weights, changes), slots

    def step():
        state[:] = jax.block_until_ready(update(*state))

    def arrays():
        return {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(state))}

    return step, arrays, arrays, tools.ORBAX


def _in_training(folder, rounds):
    """Four steps that begin with a save and end once it is durable, less four steps with none."""
    for framework, loop in (("PyTorch", _torch_loop), ("JAX", _jax_loop)):
        step, arrays, state, kinds = loop()
        step()
        peers, numbers = [kind(None, None) for kind in kinds], itertools.count()
        seconds = {}
        with midrun.Checkpointer(folder / "loop", keep=1, overlap=True) as ckpt:

            def steps(peer, step=step, arrays=arrays, state=state, ckpt=ckpt, numbers=numbers):
                if peer is ckpt:
                    ckpt.save(next(numbers), state())
                elif peer:
                    peer.state = arrays()
                    peer.save(folder / "peer")
                    peer.state = None
                for _ in range(4):
                    step()
                ckpt.wait() if peer in (ckpt, None) else _finish(peer, folder / "peer")

            for _ in range(rounds + 1):
                for peer in (None, ckpt, *peers):
                    seconds.setdefault(peer, []).append(_timed(functools.partial(steps, peer))[0])
                    shutil.rmtree(folder / "peer", ignore_errors=True)
        for peer in peers:
            peer.close()
        shutil.rmtree(folder / "loop")
        bare, *others = (np.array(each[1:]) for each in seconds.values())
        ours, *theirs = (np.median(each - bare) for each in others)
        note = f"{ours:.2f} s, {min(theirs):.2f} s; the steps take {bare.min():.1f} to {bare.max():.1f} s"
        yield f"Training time lost for a save / best peer, {framework}", 0.5, ours / min(theirs), note


def _raw(state, folder, times):
    """A disk with a cache of its own is slower for each byte of a larger write."""
    limit = tools.Limit(state, None)
    limit.save(folder)
    folder.mkdir()

    def write():
        for number in range(times):
            limit.folder = folder / str(number)
            limit.finish()

    seconds = _timed(write)[0]
    shutil.rmtree(folder)
    return seconds


def _scaled(folder, rounds):
    def save(state, **options):
        with midrun.Checkpointer(folder / "scaled", **options) as ckpt:
            ckpt.save(0, {"warm": np.ones(1)})
            before = memory.reset_peak()
            seconds = _timed(lambda: (ckpt.save(1, state), ckpt.wait()))[0]
            extra = memory.peak() - before
        shutil.rmtree(folder / "scaled")
        return seconds, extra

    states = [{str(n): torch.rand(1024) for n in range(count)} for count in (10_000, 100_000)]
    few, many = np.median([[save(each)[0] for each in states] for _ in range(rounds)], axis=0)
    del states
    yield "100,000 arrays / 10,000, time for each", 1.3, many / few / 10, f"{many:.2f} s, {few:.2f} s"
    state = workloads.tensors("gpt2")
    raw_small, raw_large = (_raw(state, folder / "scaled", times) for times in (1, 10))
    small, _ = save(state, staging_limit="1GiB")
    needed = 10 * sum(tensor.nbytes for tensor in state.values()) / 2**20 + 1536  # the limit, and some to spare
    free = min(headroom._free(Path("/"))) / 2**20
    if free < needed:
        print(f"The 15 GB rows are left out: they need {needed:.0f} MiB of free memory, and {free:.0f} are free.")
        return
    large, extra = save(
        {f"{name}{n}": tensor + n for n in range(10) for name, tensor in state.items()}, staging_limit="1GiB"
    )
    yield (
        "15 GB / 1.5 GB with a limit of 1 GiB, time for each byte",
        1.3,
        large / small / 10,
        f"{large:.1f} s, {small:.2f} s; raw writes take {raw_large:.1f} s, {raw_small:.2f} s",
    )
    yield "15 GB: peak MiB minus the limit", 128, extra - 1024, f"{extra:.0f} MiB"
