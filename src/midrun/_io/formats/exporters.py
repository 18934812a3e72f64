"""The table of the other tools' formats that `convert` writes."""

import re

from midrun._io.formats.export import Exporter
from midrun._io.formats.write_lightning import write_lightning
from midrun._io.formats.write_safetensors import write_hugging_face, write_safetensors
from midrun._io.formats.write_torch import write_torch

EXPORTERS = {
    "huggingface": Exporter(
        write_hugging_face,
        is_flat=True,
        folder_files=re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
        copied=("config.json", "generation_config.json"),
    ),
    "lightning": Exporter(write_lightning, (".ckpt",)),
    "safetensors": Exporter(write_safetensors, (".safetensors",), is_flat=True),
    "torch": Exporter(write_torch, (".pt", ".pth", ".bin")),
}
# Suffixes of formats that are not written. Without this list, such a destination would become a midrun folder.
NOT_WRITTEN = (".npz", ".npy", ".h5", ".keras", ".gguf", ".onnx")
