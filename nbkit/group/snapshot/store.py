"""Where a rank's parent keeps the rank's part of each snapshot, for it or for its successor."""

import os
import weakref

from nbkit.group.protocol.image import Image
from nbkit.group.protocol.messages import StoreSnapshot
from nbkit.group.protocol.sealed import SealedFile

# All ranks and snapshots name the same files of the notebook's data. One descriptor for each will do.
_files: "weakref.WeakValueDictionary[int, SealedFile]" = weakref.WeakValueDictionary()


class SnapshotStore:
    """One rank's parts of all snapshots, by their numbers."""

    def __init__(self) -> None:
        self._images: dict[int, Image] = {}

    def put(self, message: StoreSnapshot) -> OSError | None:
        """Keep a rank's part. Returns the error that the rank must raise, if it cannot be kept."""
        files = message.image.files
        for index, file in enumerate(files):
            if file.descriptor is None:
                return OSError(
                    "The process that keeps snapshots has too many open files. Delete some snapshots."
                )
            files[index] = _files.setdefault(os.fstat(file.descriptor).st_ino, file)
        self._images[message.number] = message.image
        return None

    def get(self, number: int) -> Image | None:
        return self._images.get(number)

    def keep_only(self, numbers: list[int]) -> None:
        for number in self._images.keys() - set(numbers):
            self._images.pop(number, None)
