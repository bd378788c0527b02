"""`heldout archive`: one file, without weights, from which a study can be verified and reported."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from heldout.analysis.study import Analysis
from heldout.control.aggregate import aggregate
from heldout.control.results_folder import for_reporting
from heldout.errors import HeldoutError
from heldout.store.files import scratch_name
from heldout.store.layout import Store
from heldout.store.packs import Pack, pack_folders
from heldout.study.loading import Study
from heldout.study.runs import kept_files

_TAR_MODES = {".tar": "w", ".xz": "w:xz", ".bz2": "w:bz2"}
_LEFT_OUT = (".safetensors", ".damaged", ".partial", ".bin")


def archive_study(store: Store, study: Study, mirror: str | None, target: Path) -> int:
    """With tables and a report that are made now, even if the results are read-only."""
    with TemporaryDirectory() as spare:
        return write_archive(aggregate(for_reporting(store, study.name, Path(spare)), study, mirror), target)


def write_archive(analysis: Analysis, target: Path) -> int:
    """It unpacks to study.yaml and results/. Returns the number of files."""
    if target.exists():
        raise HeldoutError(f"{target} already exists. Choose another name, or remove it.")
    root, study = analysis.store.root, {str(k): v for k, v in analysis.study.frozen(Path("study.yaml")).items()}
    files = {f"results/{path.relative_to(root)}": path for path in sorted(set(_files(analysis)))}
    derived = analysis.store.derived(analysis.study.name)
    made = (path for path in sorted(derived.rglob("*")) if path.is_file() and path.suffix not in _LEFT_OUT)
    files |= {f"results/{path.relative_to(derived.parent)}": path for path in made}
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(target)
    try:
        (_zip if target.suffix == ".zip" else _tar)(scratch, study, files, target.suffix)
        scratch.rename(target)
    finally:
        scratch.unlink(missing_ok=True)
    return len(files) + len(study)


def _zip(path: Path, study: dict[str, bytes], files: dict[str, Path], _: str) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in study.items():
            archive.writestr(name, content)
        for name, source in files.items():
            archive.write(source, name)


def _tar(path: Path, study: dict[str, bytes], files: dict[str, Path], suffix: str) -> None:
    with tarfile.open(path, _TAR_MODES.get(suffix, "w:gz"), dereference=True) as archive:  # type: ignore[call-overload]
        for name, content in study.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name, source in files.items():
            archive.add(source, name)


def _files(analysis: Analysis) -> Iterator[Path]:
    store, study = analysis.store, analysis.study
    plans = [entry.plan for record in analysis.registrations for entry in record.hypotheses.values()]
    runs = {run.id for run in study.runs}.union(*(plan.run_ids() for plan in plans))
    data = {one.result.data_id for run in runs if (one := analysis.evaluator.of(run))}
    data.update(benchmark.id for benchmark in study.benchmarks.values())
    packs = [f.path for f in pack_folders(store) if (pack := Pack.read(f.file)) and pack.study == study.name]
    folders = [store.ledger(study.name).parent, *packs]
    yield from filter(Path.exists, [store.format_file])
    yield from filter(Path.exists, (store.pilots / run for run in runs))
    frozen = {sha256 for _, files in kept_files(study.possible_runs) for sha256 in files.values()}
    yield from filter(Path.exists, map(store.source, frozen))
    for folder in (*folders, *map(store.work, runs), *map(store.data, data)):
        for path in folder.rglob("*"):
            is_left_out = path.suffix in _LEFT_OUT or path.parent.parent == store.leases(study.name)
            is_commands_own = folder.parent == store.runs and {"output", "code"} & set(path.relative_to(folder).parts)
            if path.is_file() and not (is_left_out or is_commands_own):
                yield path
