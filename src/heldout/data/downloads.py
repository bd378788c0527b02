"""Public files: from upstream or a mirror, checked against their pinned checksums."""

from pathlib import Path
from tempfile import TemporaryDirectory

from heldout.errors import HeldoutError
from heldout.settings.text_file import typed_path
from heldout.store.files import file_sha256, sha256, write_bytes
from heldout.store.layout import Store
from heldout.tasks.base import DataSettings, RemoteFile

_TIMEOUT_SECONDS = 15


def fetch(store: Store, settings: DataSettings, mirror: str | None) -> dict[str, Path]:
    """The local copy of each file that a test needs. With a mirror, upstream is never asked."""
    files = settings.remote_files()
    for file in files.values():
        if problem := _fetch_one(store, file, mirror):
            wanted = "".join(f"\n  DIR/{one.name}  from  {one.url}" for one in files.values())
            raise HeldoutError(
                f"{settings.kind} needs {file.name}, but {problem}. On any machine, put these files in "
                f"a folder DIR, then pass mirror=DIR (--mirror DIR to heldout):{wanted}"
            )
    return {name: store.downloads / file.name for name, file in files.items()}


def _fetch_one(store: Store, file: RemoteFile, mirror: str | None) -> str | None:
    """What went wrong, if anything."""
    target = store.downloads / file.name
    if file_sha256(target) == file.sha256:
        return None
    if mirror is None:
        return _download(file.url, file.sha256, target)
    if mirror.startswith(("http://", "https://")):
        return _download(f"{mirror.rstrip('/')}/{file.name}", file.sha256, target)
    source = typed_path(mirror) / file.name
    if not source.is_file():
        return f"{source} is not there"
    content = source.read_bytes()
    if sha256(content) != file.sha256:
        return f"{source} does not match the pinned checksum (another version, or changed line ends?)"
    write_bytes(target, content)
    return None


def _download(url: str, checksum: str, target: Path) -> str | None:
    import pooch  # slow to import, and rarely needed

    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
    try:
        with TemporaryDirectory() as folder:  # only its owner could read the file that pooch makes
            file = pooch.retrieve(url, f"sha256:{checksum}", target.name, folder, downloader=downloader)
            content = Path(file).read_bytes()
    except OSError as error:  # every error of requests is one
        return f"the download from {url} failed ({type(error).__name__})"
    except ValueError:
        return f"the reply from {url} does not match the pinned checksum"
    write_bytes(target, content)
    return None
