"""The table of the other tools' formats that `convert` writes."""

import re

from midrun._io.formats.export import Exporter
from midrun._io.formats.write_keras import ARCHIVE, WEIGHTS_FILE, write_keras
from midrun._io.formats.write_lightning import write_lightning
from midrun._io.formats.write_orbax import write_orbax
from midrun._io.formats.write_peft import write_peft
from midrun._io.formats.write_safetensors import write_hugging_face, write_safetensors
from midrun._io.formats.write_torch import write_torch

EXPORTERS = {
    "huggingface": Exporter(
        write_hugging_face,
        is_flat=True,
        folder_files=re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
        indexes=("model.safetensors.index.json",),
        copied=("config.json", "generation_config.json"),
    ),
    "keras": Exporter(write_keras, (ARCHIVE, WEIGHTS_FILE), has_own_names=True),
    "lightning": Exporter(write_lightning, (".ckpt",)),
    "orbax": Exporter(
        write_orbax,
        folder_files=re.compile(
            r"(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]+)|array_metadatas/process_\d+"
            r"|_(CHECKPOINT_)?METADATA|_sharding|_strings\.json|commit_success\.txt"
        ),
        indexes=("_CHECKPOINT_METADATA", "_METADATA", "commit_success.txt"),
        depth=2,
        is_whole_folder=True,
    ),
    "peft": Exporter(
        write_peft,
        has_own_names=True,
        folder_files=re.compile(r"adapter_(config\.json|model\.(safetensors|bin))"),
        indexes=("adapter_config.json",),
    ),
    "safetensors": Exporter(write_safetensors, (".safetensors",), is_flat=True),
    "torch": Exporter(write_torch, (".pt", ".pth", ".bin")),
}
# Suffixes of formats that are not written. Without this list, such a destination would become a midrun folder.
NOT_WRITTEN = (".npz", ".npy", ".h5", ".gguf", ".onnx")
