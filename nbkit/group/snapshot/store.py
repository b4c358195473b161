"""Where a rank's parent keeps the rank's part of each snapshot, for it or for its successor."""

import os
import weakref

from nbkit.group.protocol.image import Image
from nbkit.group.protocol.messages import KeepOnly, StoreSnapshot
from nbkit.group.protocol.sealed import SealedFile

# Ranks and snapshots share files. One descriptor for each will do.
_files: "weakref.WeakValueDictionary[int, SealedFile]" = weakref.WeakValueDictionary()


class SnapshotStore:
    """One rank's parts of all snapshots, by their numbers."""

    def __init__(self) -> None:
        self._images: dict[int, Image] = {}
        self._spare: SealedFile | None = None
        self._exported: set[int] = set()

    def put(self, message: StoreSnapshot) -> OSError | None:
        """Keep a rank's part. Returns the error that the rank must raise, if it cannot be kept."""
        files = message.image.files
        for index, file in enumerate(files):
            if file.descriptor is None:
                return OSError(
                    "The process that keeps snapshots has too many open files. Delete some snapshots."
                )
            files[index] = _files.setdefault(os.fstat(file.descriptor).st_ino, file)
            files[index].size = file.size
        self._images[message.number] = message.image
        return None

    def get(self, number: int) -> Image | None:
        return self._images.get(number)

    def export(self, number: int) -> Image | None:
        """The same, for a reader that may outlast the snapshot. Its memory is then never used again."""
        self._exported.add(number)
        return self.get(number)

    def latest(self) -> Image | None:
        return next(reversed(self._images.values()), None)

    def take_spare(self) -> SealedFile | None:
        """The file of a snapshot that was dropped. Its pages are far quicker to write than new ones."""
        spare, self._spare = self._spare, None
        return spare

    def keep_only(self, message: KeepOnly) -> None:
        for number in self._images.keys() - set(message.numbers):
            if (image := self._images.pop(number, None)) and number not in self._exported:
                self._spare = image.files[0]
        self._exported &= self._images.keys()
        if not message.keeps_spare:
            self._spare = None
