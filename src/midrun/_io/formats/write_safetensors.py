"""Writing one safetensors file, or the shards of a Hugging Face folder."""

import json
from pathlib import Path

from midrun._array import dtypes
from midrun._io import names, tree
from midrun._io.formats.export import Bytes, refuse
from midrun._io.formats.native import pack
from midrun._io.source import Source

SHARD_BYTES = 5_000_000_000


def write_safetensors(source: Source, data: Bytes, file: Path) -> None:
    _safetensors(source, _flat(source), data, file)


def write_hugging_face(source: Source, data: Bytes, folder: Path) -> None:
    shards: list[dict[str, int]] = [{}]
    sizes = [0]
    for name, array in _flat(source).items():
        if shards[-1] and sizes[-1] + source.size_of(array) > SHARD_BYTES:
            shards, sizes = [*shards, {}], [*sizes, 0]
        shards[-1][name] = array
        sizes[-1] += source.size_of(array)
    if len(shards) == 1:
        _safetensors(source, shards[0], data, folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _safetensors(source, shard, data, folder / file)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _flat(source: Source) -> dict[str, int]:
    """With dots between the segments."""
    flat, problems = dict[str, int](), []
    for name, leaf in tree.leaves(source.tree):
        key = ".".join(names.string_key(segment.removeprefix("#")) for segment in name.split("/"))
        if type(leaf) is not int or source.info(leaf).dtype not in dtypes.SAFETENSORS:
            problems.append(
                (name, "is no array" if type(leaf) is not int else f"has the dtype {source.info(leaf).dtype}")
            )
        elif key in flat or key in ("", "__metadata__"):
            problems.append((name, f"cannot have the name {key!r}"))
        else:
            flat[key] = leaf
    refuse(problems, "safetensors")
    return flat


def _safetensors(source: Source, arrays: dict[str, int], data: Bytes, file: Path) -> None:
    # Widest first, so that each is aligned.
    ordered = sorted(arrays.items(), key=lambda item: -dtypes.itemsize(source.info(item[1]).dtype))
    with file.open("wb") as out:
        out.write(
            pack.header((name, (info := source.info(n)).dtype, info.shape, source.size_of(n)) for name, n in ordered)
        )
        for name, array in ordered:
            out.writelines(data(name, array))
