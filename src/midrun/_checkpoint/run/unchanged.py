"""Whether a step that is saved again has changed, judged by checksums."""

from midrun._checkpoint.save import Save
from midrun._errors import CorruptCheckpoint
from midrun._io import names, tree
from midrun._io.formats.native.source import open_native
from midrun._io.storage import Folder
from midrun._io.tree import Value
from midrun._state import compare


def is_stored(save: Save, folder: Folder) -> bool:
    """Whether the folder holds this rank's part of the snapshot, whole and durably."""
    snapshot, collective = save.snapshot, save.collective
    try:
        source = open_native(folder, collective.rank, collective.size)
        if source.world_size != collective.size or source.internal is None or snapshot.internal is None:
            return False
        for pack in source.index.of_rank(source.rank).packs:
            source.index.check_file(pack, "arrays")
        source.folder.sync()  # its writer may have died just before that
        # The rest of the internal state is about how the run began.
        internal = (
            [tree.find(each, key) or Value(None) for each in (snapshot.internal, source.internal)]
            for key in ("random", names.ATTRIBUTES)
        )
        return all(
            compare.same(ours, snapshot, theirs, source) for ours, theirs in [[snapshot.tree, source.tree], *internal]
        )
    except (CorruptCheckpoint, FileNotFoundError):
        return False
