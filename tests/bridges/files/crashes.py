"""Crashes a bridge at a chosen system call, and can then undo whatever the bridge had not synced."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

from qmgr.bridges.files import directory


class Crash(BaseException):
    """The process has ended. Every later step raises it too, so that no cleanup has an effect."""


def get_path(descriptor, name=b""):
    return Path(os.readlink(f"/proc/self/fd/{descriptor}"), os.fsdecode(name))


class CrashInjector:
    """Counts the steps of a bridge, and raises `Crash` from the step with the index `crash_index` on."""

    def __init__(self, crash_index):
        self._remaining_steps = crash_index
        #: For each change that is not durable: the inodes of which one must be synced, and how to undo it.
        self._unsynced_changes = []
        self._unsynced_files = {}

    def count_step(self):
        self._remaining_steps -= 1
        if self._remaining_steps < 0:
            raise Crash

    @contextmanager
    def intercept_calls(self, monkeypatch):
        """Within the block, each change to a directory and each sync is a step."""
        with monkeypatch.context() as patch:
            for name in ("mkdir", "rmdir", "unlink", "rename", "fsync"):
                patch.setattr(os, name, self._wrap_call(getattr(os, name), getattr(self, f"_record_{name}")))
            rename = self._wrap_call(directory.rename_without_replacing, self._record_move)
            patch.setattr(directory, "rename_without_replacing", rename)
            create_file = self._wrap_call(directory.Directory.create_file, self._record_creation)
            patch.setattr(directory.Directory, "create_file", create_file)
            yield

    def lose_power(self, root):
        """Empty the files under `root` that were not synced, and undo the changes to directories that were not."""
        for _, undo_change in reversed(self._unsynced_changes):
            with suppress(OSError):
                undo_change()
        for path in root.rglob("*"):
            if path.is_file() and path.stat().st_ino in self._unsynced_files:
                path.write_bytes(b"")

    def _wrap_call(self, call, prepare_record):
        def call_as_step(*arguments, **options):
            self.count_step()
            change = prepare_record(*arguments, **options)
            result = call(*arguments, **options)
            if change:
                descriptors, undo_change = change
                self._unsynced_changes.append(
                    ({os.fstat(descriptor).st_ino for descriptor in descriptors}, undo_change)
                )
            if prepare_record == self._record_creation:
                self._unsynced_files[os.fstat(result).st_ino] = None
            return result

        return call_as_step

    def _record_fsync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        self._unsynced_files.pop(inode, None)
        self._unsynced_changes = [change for change in self._unsynced_changes if inode not in change[0]]

    def _record_creation(self, parent, name, mode=0):
        return [parent.descriptor], get_path(parent.descriptor, name).unlink

    def _record_mkdir(self, name, mode, dir_fd):
        return [dir_fd], get_path(dir_fd, name).rmdir

    def _record_rmdir(self, name, dir_fd):
        return [dir_fd], get_path(dir_fd, name).mkdir

    def _record_unlink(self, name, dir_fd):
        path = get_path(dir_fd, name)
        content, status = path.read_bytes(), path.stat()

        def restore_file():
            path.write_bytes(content)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

        return [dir_fd], restore_file

    def _record_rename(self, source_name, name, src_dir_fd, dst_dir_fd):
        return self._record_move(src_dir_fd, source_name, dst_dir_fd, name)

    def _record_move(self, source_directory, source_name, target_directory, name):
        source_path, path = get_path(source_directory, source_name), get_path(target_directory, name)
        replaced_content = path.read_bytes() if path.is_file() else None

        def undo_move():
            path.rename(source_path)
            if replaced_content is not None:
                path.write_bytes(replaced_content)

        return [source_directory, target_directory], undo_move
