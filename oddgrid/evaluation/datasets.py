"""The base of our TFDS builders."""

import contextlib
import io
import shutil
from pathlib import Path
from typing import Any

import filelock
import tensorflow_datasets as tfds

from oddgrid.distributed import hosts
from oddgrid.io import files, store
from oddgrid.io.paths import cache_folder, digest, is_remote

_LAST_FILE = "dataset_info.json"


class LocalBuilder(tfds.core.dataset_builder.ShardBasedBuilder):
    """Needs no TensorFlow at any size, unlike `GeneratorBasedBuilder`, and never asks TFDS's public bucket.

    TFDS finishes a build by renaming a folder, so for a `gs://` data_dir it works in this host's cache, and
    the finished files go to and from the bucket.
    """

    portable = True  # Whether the built files are of use on another machine.

    def __init__(self, *, data_dir: str | None = None, **options: Any) -> None:
        self._bucket = files.resolve(data_dir) if data_dir and is_remote(data_dir) else None
        local = str(cache_folder("datasets") / digest(str(self._bucket))) if self._bucket else data_dir
        super().__init__(**{"file_format": "array_record", "data_dir": local, **options})

    def download_and_prepare(self, **options: Any) -> None:
        options.setdefault("download_config", tfds.download.DownloadConfig(try_download_gcs=False))
        local = Path(self.data_dir)
        remote = self._bucket / local.relative_to(self.data_dir_root) if self._bucket and self.portable else None
        uploaded = remote is not None and (remote / _LAST_FILE).exists()
        if not self.is_prepared():
            # TFDS announces a download of unknown size, which is not what happens here.
            with filelock.FileLock(f"{local}.lock"), contextlib.redirect_stdout(io.StringIO()):
                if remote and uploaded and not self.is_prepared():
                    with files.staged_folder(local) as staging:
                        shutil.copytree(store.local_folder(remote), staging, symlinks=True, dirs_exist_ok=True)
                super().download_and_prepare(**options)
                # If it was fetched, or another process built it meanwhile, its description has not been read yet.
                self.info.read_from_directory(self.data_dir)
        if remote and not uploaded and hosts.is_lead():
            store.upload(local, remote, last=_LAST_FILE)
