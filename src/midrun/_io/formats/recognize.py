"""Telling by their contents what a file or folder of another tool's is."""

import json
import re

from midrun._errors import CheckpointError, CheckpointNotFound, CorruptCheckpoint
from midrun._io.formats import arrays, orbax, pytorch
from midrun._io.formats.files import File, Malformed
from midrun._io.formats.foreign import Opaque, Parsed, open_foreign, parsing
from midrun._io.source import Source
from midrun._io.storage import Folder, stand_ins

# The weights of a Hugging Face folder, in the order of its own preference.
WEIGHTS = [
    f"{stem}{suffix}{index}"
    for suffix, stems in [
        (".safetensors", ["model", "diffusion_pytorch_model", "adapter_model"]),
        (".bin", ["pytorch_model"]),
    ]
    for stem in stems
    for index in ("", ".index.json")
]
_TRAINER_STATE, _TRAINER_PARTS = "trainer_state.json", ("optimizer", "scheduler", "scaler")
_OTHER_OPTIMIZERS = re.compile(r"optimizer|global_step\d")


def recognize(path: Folder, names: list[str], step: int | None) -> Source | None:
    """None for a folder that no reader knows."""
    with parsing(path):
        if steps := orbax.steps(path, names):
            if step is not None and step not in steps:
                raise CheckpointNotFound(f"{path} has no step {step}. Its steps are {', '.join(map(str, steps))}.")
            step = max(steps) if step is None else step
            return open_foreign(steps[step], orbax.read(steps[step], step))
        if not names and path.is_file():
            # An index stands for the files beside it, so it stays where it is.
            path = path if path.path.endswith(".json") else path.followed()
            parsed: Parsed | None = _file(File.at(path))
        else:
            parsed = _folder(path, names)
        if parsed is None:
            return None
        if step is not None:
            raise CheckpointNotFound(f"{path} is one checkpoint, not a run. Leave out the step.")
        return open_foreign(path, parsed)


def with_trainer_state(source: Source) -> Source:
    """For the folder of a transformers `Trainer`'s step: all that it holds, where `recognize` shows the weights."""
    folder = source.folder
    if folder.is_file() or _TRAINER_STATE not in (names := folder.list()):
        return source
    with parsing(folder):
        parts = {"model": _folder(folder, names)}
        parts |= {entry: _file(File(folder, f"{entry}.pt")) for entry in _TRAINER_PARTS if f"{entry}.pt" in names}
        step = json.loads(File(folder, _TRAINER_STATE).read())["global_step"]
        state = {entry: part.state for entry, part in parts.items() if part} | {"global_step": step}
        if "optimizer" not in state and (others := [name for name in names if _OTHER_OPTIMIZERS.match(name)]):
            state["optimizer"] = Opaque(f"kept in {others[0]} by DeepSpeed or FSDP")
        return open_foreign(folder, Parsed("transformers", state))


def _folder(folder: Folder, names: list[str]) -> Parsed | None:
    if orbax.is_orbax(names):
        return orbax.read(folder)
    if ".metadata" in names:
        return pytorch.read_distributed(folder)
    if any(name.endswith(".distcp") for name in names):
        raise Malformed("its .metadata is missing, which DCP writes last and which some ways of copying leave out")
    if weights := next((name for name in WEIGHTS if name in names), None):
        return _file(File(folder, weights))
    if any("-00001-of-" in name for name in names):
        raise Malformed("the index of its shards is missing")
    return None


def _file(file: File) -> Parsed:
    head, where = file.head(512), f"{file.folder}/{file.name}"
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if head[8:9] == b"{" and 0 in head[:8]:
        return arrays.read_safetensors(file)
    if head.startswith(b"PK"):
        return _archive(file)
    if head.startswith(b"\x89HDF"):
        return arrays.read_hdf5(file)
    if head[:1] == b"\x80":
        return pytorch.read_legacy(file)
    stand_ins.check(file.folder, file.name)
    if text.startswith(b"<"):
        raise CorruptCheckpoint(
            f"{where} is an HTML or XML page, most likely the error of a download. Check the URL and your access."
        )
    if text.startswith(b"{") and (b'"weight_map"' in head or file.name.endswith(".index.json")):
        return _sharded(file)
    if not head.strip(b"\0") or len(head) < 9:
        raise Malformed("it is empty or cut off")
    raise CheckpointError(f"{where} is a file of no format that midrun knows. Load it with the tool that wrote it.")


def _archive(file: File) -> Parsed:
    archive = file.archive()
    members = archive.namelist()
    if any(member.partition("/")[2] == "data.pkl" for member in members):
        return pytorch.read_archive(file, archive)
    if "model.weights.h5" in members:
        return arrays.read_keras(file, archive)
    if all(member.endswith(".npy") for member in members):
        return arrays.read_npz(file, archive)
    raise CheckpointError(f"{file.name} is a zip archive, and none of torch, Keras or NumPy. Unpack it first.")


def _sharded(index: File) -> Parsed:
    places = json.loads(index.read())["weight_map"]
    if any(name.endswith(".json") for name in places.values()):
        raise Malformed("its index names another index")
    shards = {name: _file(File(index.folder, name)) for name in dict.fromkeys(places.values())}
    if lacking := [key for key, name in places.items() if key not in shards[name].state]:
        raise Malformed(f"{places[lacking[0]]} lacks {lacking[0]}, which the index puts there")
    archives = [archive for shard in shards.values() for archive in shard.archives]
    return Parsed("Hugging Face", {key: shards[name].state[key] for key, name in places.items()}, archives=archives)
