"""The stages of a batch job: inspect existing results, process the rest, and export datasets."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from eovsam.batch import resume
from eovsam.batch.dataset_export import DatasetExport
from eovsam.batch.device_processes import check_devices, spawn_device_workers
from eovsam.batch.failures import FileFailure
from eovsam.batch.file_locks import WorkerLocks
from eovsam.batch.inputs import InputFile, find_common_directory
from eovsam.batch.lazy_model import LazyModel
from eovsam.batch.overlays import OverlayRenderer, find_conflicting_visualization
from eovsam.batch.resume import ExistingResult, InputDigestCache
from eovsam.batch.summary import JobOutcome, save_class_counts
from eovsam.batch.worker import BatchWorker
from eovsam.export.datasets import DATASET_WRITERS
from eovsam.export.result_files import MAP_DIRECTORY_NAMES, create_result_directories
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import console, track_progress

ExistingResults = dict[InputFile, ExistingResult]


@dataclass(frozen=True)
class BatchJob:
    """A resumable segmentation job, which may run concurrently with others of the same settings.

    Attributes:
        model: The model and its options.
        renderer: Draws the overlays and blurred copies.
        overwrite: Replace outdated results; if there are none, recompute all results.
        extra_devices: Devices that each get a worker subprocess, in addition to `model.device`.
    """

    model: LazyModel
    renderer: OverlayRenderer = field(default_factory=OverlayRenderer)
    overwrite: bool = False
    extra_devices: Sequence[str | None] = ()

    def _inspect_file(
        self, file: InputFile, digests: InputDigestCache
    ) -> ExistingResult | FileFailure:
        try:
            return resume.inspect_result(file, self.model.setup, self.renderer, digests)
        except Exception as error:
            return FileFailure.from_exception(file.path, error)

    def _inspect_files(
        self, files: Sequence[InputFile], digests: InputDigestCache
    ) -> dict[InputFile, ExistingResult | FileFailure]:
        tracked_files = track_progress(files, "Checking", transient=True)
        states = map_with_prefetch(lambda file: self._inspect_file(file, digests), tracked_files)
        return dict(zip(files, states, strict=True))

    def _find_complete_results(
        self, files: Sequence[InputFile], digests: InputDigestCache
    ) -> ExistingResults:
        """Return the inputs that need no work, and load the model if any input needs inference.

        The model is loaded before anything is deleted, so that a load error loses no results.
        """
        initial_setup = self.model.setup
        states = {
            file: state
            for file, state in self._inspect_files(files, digests).items()
            if isinstance(state, ExistingResult)
        }
        if self.overwrite or sum(state.is_up_to_date for state in states.values()) < len(files):
            check_devices(self.extra_devices)
            self.model.load_pipeline()
        if self.model.setup != initial_setup:  # the cached setup was stale
            return self._find_complete_results(files, digests)
        return {file: state for file, state in states.items() if state.is_complete}

    def _inspect_pending_files(
        self,
        files: Sequence[InputFile],
        digests: InputDigestCache,
        locks: WorkerLocks,
        has_other_workers: bool,
    ) -> ExistingResults:
        """Inspect `files`, reporting and omitting those whose input or results are unreadable."""
        states = {}
        for file, state in self._inspect_files(files, digests).items():
            if has_other_workers and (isinstance(state, FileFailure) or state.conflicting_path):
                locks.wait_for_input(file)  # another worker may have been writing its results
                state = self._inspect_file(file, digests)
            if isinstance(state, FileFailure):
                console.print(state.message, style="red")
            else:
                states[file] = state
        return states

    def _prepare_output_directory(
        self,
        files: Sequence[InputFile],
        complete_states: ExistingResults,
        exports: Sequence[DatasetExport],
        digests: InputDigestCache,
        locks: WorkerLocks,
    ) -> ExistingResults:
        """Validate the job, register this worker, and delete all results that will be replaced.

        Deleting them first ensures that an interrupted job never leaves old and new results mixed.
        The caller must hold the directory lock. Returns the state of each readable input.
        """
        output_directory, setup = files[0].output_directory, self.model.setup
        has_other_workers = locks.has_other_workers(setup.settings_digest)
        # Another worker may have started to overwrite while this one waited for the lock.
        states = {
            file: state
            for file, state in complete_states.items()
            if state.version == resume.get_result_version(file)
        }
        pending_files = [file for file in files if file not in states]
        states |= self._inspect_pending_files(pending_files, digests, locks, has_other_workers)
        resume.check_class_list_consistent(files, setup.vocabulary.labels)
        resume.check_replaceable(states, self.overwrite, self.model.options.high_recall)
        outdated_exports = [
            export for export in exports if export.check_replaceable(files, self.overwrite)
        ]
        outdated_files = [file for file, state in states.items() if state.is_outdated]
        # In any of these three cases an overwrite may be in progress, and is resumed.
        if self.overwrite and not (outdated_files or outdated_exports or has_other_workers):
            outdated_files = [file for file in states if not resume.find_edited_file(file)]
        for file in outdated_files:
            resume.check_no_conflict(
                find_conflicting_visualization(file, self.renderer.subdirectories)
            )
        locks.register_worker(setup.settings_digest)
        if outdated_files or not all(state.is_complete for state in states.values()):
            create_result_directories(
                output_directory, (*MAP_DIRECTORY_NAMES, *self.renderer.subdirectories)
            )
        for file in outdated_files:
            resume.remove_results(file)
            states[file] = ExistingResult()
        self.model.save_setup_cache(output_directory)
        return states

    def _process_pending_files(
        self, states: ExistingResults, worker: BatchWorker, output_directory: Path
    ) -> tuple[JobOutcome, set[InputFile]]:
        """Process the incomplete inputs. Return the outcome and all inputs that are complete."""
        complete_files = {file for file, state in states.items() if state.is_complete}
        outcome = JobOutcome(skipped_count=len(complete_files))
        for file in complete_files:
            outcome.add_input(file.path, states[file].class_counts)
        pending_files = [file for file in states if file not in complete_files]
        has_warned = False
        with ExitStack() as stack:
            if self.extra_devices and self.model.is_loaded and len(pending_files) > 1:
                stack.enter_context(
                    spawn_device_workers(
                        self.extra_devices, self.model, self.renderer, pending_files
                    )
                )
            file_outcomes = stack.enter_context(closing(worker.process_files(pending_files)))
            for file, file_outcome in file_outcomes:
                if isinstance(file_outcome, FileFailure):
                    file_outcome.report_or_raise(lambda: worker.run_self_test(output_directory))
                    continue
                complete_files.add(file)
                outcome.status_counts[file_outcome.status] += 1
                outcome.add_input(file.path, file_outcome.class_counts)
                if file_outcome.needs_rasterio and not has_warned:
                    has_warned = True
                    console.print(
                        f"{file.path} is georeferenced. GeoTIFF label maps need the `geo` "
                        "extra: run `pip install rasterio`, then rerun this command.",
                        style="yellow",
                    )
        return outcome, complete_files

    def _recheck_failed_files(
        self,
        files: Sequence[InputFile],
        complete_files: set[InputFile],
        outcome: JobOutcome,
        digests: InputDigestCache,
    ) -> None:
        """Add to `complete_files` and `outcome` the failed inputs that another worker completed."""
        for file in (file for file in files if file not in complete_files):
            state = self._inspect_file(file, digests)
            if isinstance(state, FileFailure) or not state.is_complete or state.conflicting_path:
                continue
            complete_files.add(file)
            outcome.status_counts["other_worker"] += 1
            outcome.add_input(file.path, state.class_counts)

    def run(
        self, files: Sequence[InputFile], input_paths: Sequence[Path], formats: Sequence[str]
    ) -> JobOutcome:
        """Run the job. An input that fails is reported on stderr, and the others continue.

        Args:
            files: The non-empty result of `plan_inputs`.
            input_paths: The paths given to `plan_inputs`. Exported file names are relative to
                their common directory.
            formats: The dataset formats to export.

        Returns:
            The file and class counts, including the results of earlier runs and other workers.

        Raises:
            InputError: The output directory has results or files that may not be replaced.
            EovsamError: The model cannot be loaded, the disk is full, or every input would fail.
        """
        output_directory = files[0].output_directory
        input_root = find_common_directory(input_paths) if formats else output_directory
        digests = InputDigestCache(output_directory)
        with ExitStack() as stack:
            stack.callback(digests.save_cache)
            states = self._find_complete_results(files, digests)
            setup = self.model.setup
            exports = [
                DatasetExport(output_directory / name, setup.settings_digest, self.renderer.blurred)
                for name in formats
            ]
            locks = stack.enter_context(WorkerLocks(output_directory))
            with locks.lock_output_directory():
                states = self._prepare_output_directory(files, states, exports, digests, locks)
            worker = BatchWorker(self.model, self.renderer, locks, digests)
            outcome, complete_files = self._process_pending_files(states, worker, output_directory)
            # The first worker to get the lock writes the exports; the others see them up to date.
            with locks.lock_output_directory():
                self._recheck_failed_files(files, complete_files, outcome, digests)
                outcome.failed_count = len(files) - len(complete_files)
                if ordered_files := [file for file in files if file in complete_files]:
                    vocabulary = setup.vocabulary
                    save_class_counts(outcome.class_counts, vocabulary.labels, output_directory)
                    for export in exports:
                        outcome.export_failures |= export.write_dataset(
                            ordered_files,
                            outcome.empty_inputs,
                            input_root,
                            setup.class_is_thing,
                            vocabulary.ids,
                        )
        for name in sorted(DATASET_WRITERS.keys() - formats):
            export = DatasetExport(
                output_directory / name, setup.settings_digest, self.renderer.blurred
            )
            if outcome.status_counts and export.is_stale(ordered_files, input_paths):
                console.print(
                    f"{export.directory} still holds the earlier results; add --format {name} to "
                    "update it."
                )
        return outcome
