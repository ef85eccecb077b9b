"""A batch job's worker: a pipeline of reader threads, inference and writer threads."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from eovsam.batch import resume
from eovsam.batch.failures import FileFailure
from eovsam.batch.file_locks import WorkerLocks
from eovsam.batch.inputs import InputFile
from eovsam.batch.lazy_model import LazyModel
from eovsam.batch.overlays import OverlayRenderer, remove_visualizations, write_jpeg
from eovsam.batch.summary import ClassCounts, FileStatus
from eovsam.data.io.images import read_image
from eovsam.data.io.video import VideoFrame, count_frames, read_frames
from eovsam.errors import EovsamError
from eovsam.export.corrected_results import find_changed_files, read_result, update_label_maps
from eovsam.export.geotiff import Georeference, can_write_geotiff, may_be_georeferenced
from eovsam.export.result_files import (
    MAP_DIRECTORY_NAMES,
    ResultOrigin,
    build_result_metadata,
    write_bytes,
)
from eovsam.inference.tracking import Tracker
from eovsam.structures.result import Result
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import track_progress

if TYPE_CHECKING:  # imports PyTorch
    from eovsam.inference.predictors.base import LoadedImage

MAX_BUFFERED_ITEMS = 32  # while an inference batch fills
BLUR_HISTORY_FRAME_COUNT = 5  # an undetected object stays blurred for this many frames


class FileOutcome(NamedTuple):
    """The outcome of an input that was completed.

    Attributes:
        status: How it was completed.
        class_counts: The classes in its results.
        needs_rasterio: It is georeferenced, but no GeoTIFF was written for lack of rasterio.
    """

    status: FileStatus
    class_counts: ClassCounts
    needs_rasterio: bool = False


_Attempt = tuple[InputFile, FileOutcome | FileFailure | None]  # None: locked by another worker


@dataclass
class _WorkItem:
    """An image or frame that passes through the reading, inference and writing stages."""

    file: InputFile
    image: LoadedImage | None = None  # set only while the item awaits inference
    result: Result | None = None
    failure: FileFailure | None = None


@dataclass
class _ImageItem(_WorkItem):
    existing: resume.ExistingResult | None = None  # None unless this worker holds the lock
    origin: ResultOrigin | None = None


@dataclass(kw_only=True)
class _FrameItem(_WorkItem):
    index: int
    frame: VideoFrame
    metadata: dict[str, Any] | None = None  # the result JSON, once it is on disk
    previous_results: Sequence[Result] = ()
    visualizations: dict[str, Image.Image] = field(default_factory=dict)  # by subdirectory


@dataclass(frozen=True)
class BatchWorker:
    """Processes the inputs that it can lock.

    Attributes:
        model: The model and its options.
        renderer: Draws the overlays and blurred copies.
        locks: This worker's locks.
        digests: The cache of input hashes.
    """

    model: LazyModel
    renderer: OverlayRenderer
    locks: WorkerLocks
    digests: resume.InputDigestCache

    def run_self_test(self, output_directory: Path) -> None:
        """Segment and draw a blank image, and write a test file to each output subdirectory.

        An exception from this method indicates an error that every input would hit. Nothing is
        tested if the model is not loaded.

        Args:
            output_directory: The job's output directory.
        """
        if not self.model.is_loaded:
            return
        result = self.model.load_pipeline()(Image.new("RGB", (64, 48)))
        for subdirectory in self.renderer.subdirectories:
            self.renderer.encode_jpeg(subdirectory, result)
        for subdirectory in (*MAP_DIRECTORY_NAMES, *self.renderer.subdirectories):
            test_path = output_directory / subdirectory / ".eovsam-trial"
            write_bytes(test_path, b"trial")
            test_path.unlink(missing_ok=True)

    def _inspect_locked_file(self, file: InputFile) -> tuple[resume.ExistingResult, ResultOrigin]:
        """Inspect `file` after locking it, because another worker may have written its results."""
        setup = self.model.setup
        existing = resume.inspect_result(file, setup, self.renderer, self.digests)
        resume.check_replaceable({file: existing}, overwrite=False)
        origin = ResultOrigin(file.path.name, self.digests.get_digest(file), setup.settings_digest)
        return existing, origin

    def _segment_batch(self, batch: Sequence[_WorkItem]) -> None:
        """Set each item's `result` or `failure`. A failed batch is retried one item at a time."""
        try:
            images = [item.image for item in batch if item.image]
            results = self.model.load_pipeline().run_batch(images)
        except Exception as error:
            failure = FileFailure.from_exception(batch[0].file.path, error)
        else:
            for item, result in zip(batch, results, strict=True):
                item.image, item.result = None, result
            return
        if len(batch) == 1:
            batch[0].image, batch[0].failure = None, failure
        else:
            for item in batch:
                self._segment_batch([item])

    def _segment_items[Item: _WorkItem](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items` in order, after batched inference on those that have an `image`."""
        buffer: list[Item] = []
        batch: list[Item] = []
        for item in items:
            buffer.append(item)
            if item.image:
                batch.append(item)
            if batch and (
                len(batch) == self.model.load_pipeline().batch_size
                or len(buffer) == MAX_BUFFERED_ITEMS
            ):
                self._segment_batch(batch)
                batch = []
            if not batch:
                yield from buffer
                buffer = []
        if batch:
            self._segment_batch(batch)
        yield from buffer

    def _load_image_item(self, item: _ImageItem) -> None:
        """Load the input for inference, or its stored result if it needs only drawing."""
        file = item.file
        item.existing, item.origin = self._inspect_locked_file(file)
        if not item.existing.is_up_to_date:
            item.image = self.model.load_pipeline().load_image(file.path)
        elif not item.existing.is_complete:
            class_is_thing = self.model.setup.class_is_thing
            item.result = read_result(file.result_files, class_is_thing, read_image(file.path))

    def _encode_jpegs(
        self, subdirectories: Sequence[str], result: Result, corrections_digest: str
    ) -> dict[str, bytes]:
        """Draw the visualizations, except blurred ones in which nothing would be blurred."""
        assert result.labels is not None
        has_objects = bool(result.segments) or bool(result.labels.max() >= 0)
        return {
            name: self.renderer.encode_jpeg(name, result, corrections_digest)
            for name in subdirectories
            if has_objects or not self.renderer.is_blurred(name)
        }

    def _write_image_item(self, item: _ImageItem) -> FileOutcome:
        file, result, existing = item.file, item.result, item.existing
        assert existing and item.origin
        if result is None:
            return FileOutcome("other_worker", existing.class_counts)
        subdirectories = existing.stale_visualizations
        # Drawn first, so that an image that cannot be drawn gets no result.
        jpegs = self._encode_jpegs(subdirectories, result, existing.corrections_digest)
        outcome = FileOutcome("redrawn", existing.class_counts)
        if not existing.is_up_to_date:
            metadata, needs_rasterio = self._write_result(file, result, item.origin)
            state, class_is_thing = resume.ExistingResult(), self.model.setup.class_is_thing
            state.add_stored_result(file.result_files, metadata, class_is_thing)
            outcome = FileOutcome("segmented", state.class_counts, needs_rasterio)
            if state.corrections_digest:  # an edited file was kept while the others were rewritten
                result = read_result(file.result_files, class_is_thing, result.image)
                jpegs = self._encode_jpegs(subdirectories, result, state.corrections_digest)
        update_label_maps(file.result_files, result)
        remove_visualizations(file, [name for name in subdirectories if name not in jpegs])
        for subdirectory, data in jpegs.items():
            write_jpeg(file, subdirectory, data)
        return outcome

    def _write_result(
        self, file: InputFile, result: Result, origin: ResultOrigin
    ) -> tuple[dict[str, Any], bool]:
        """Write an image's result. Return its JSON, and `FileOutcome.needs_rasterio`."""
        assert result.image
        georeference, needs_rasterio = None, False
        if may_be_georeferenced(file.path):
            if can_write_geotiff():
                georeference = Georeference.from_file(file.path, result.image.info.get("no_data"))
            else:
                needs_rasterio = True
        is_georeferenced = georeference is not None or needs_rasterio
        metadata = build_result_metadata(
            result, origin, self.model.vocabulary.ids, is_georeferenced
        )
        remove_visualizations(file)
        return file.result_files.write_result(result, metadata, georeference), needs_rasterio

    def _process_images(
        self, files: Sequence[InputFile], show_progress: bool
    ) -> Generator[_Attempt]:
        def read_item(lock_attempt: tuple[InputFile, bool]) -> _ImageItem:
            file, is_acquired = lock_attempt
            item = _ImageItem(file)
            try:
                if is_acquired:
                    self._load_image_item(item)
            except Exception as error:
                item.failure = FileFailure.from_exception(file.path, error, while_reading=True)
            return item

        def write_item(item: _ImageItem) -> _Attempt:
            if item.failure or not item.existing:
                return item.file, item.failure
            try:
                return item.file, self._write_image_item(item)
            except Exception as error:
                return item.file, FileFailure.from_exception(item.file.path, error)

        # Images that need tiling are too large to prefetch many; 0 selects the default pool size.
        thread_count = 1 if self.model.options.tile else 0
        lock_attempts = ((file, self.locks.try_acquire_input(file)) for file in files)
        items = map_with_prefetch(read_item, lock_attempts, thread_count)
        if show_progress:
            description = "Segmenting" if self.model.is_loaded else "Drawing"
            items = track_progress(items, description, len(files))
        with closing(items):
            yield from map_with_prefetch(write_item, self._segment_items(items), thread_count)

    def _track_objects(
        self, items: Iterable[_FrameItem], keeps_history: bool
    ) -> Iterator[_FrameItem]:
        """Assign consistent segment ids across frames. Stored frames keep their ids."""
        tracker, history = Tracker(), deque[Result](maxlen=BLUR_HISTORY_FRAME_COUNT)
        for item in items:
            if item.failure:
                raise EovsamError(item.failure.message)
            assert item.result
            if item.metadata:
                tracker.record_segments(item.result.segments or ())
            else:
                item.result = tracker.update(item.result)
            item.previous_results = tuple(history)
            if keeps_history:
                history.append(item.result)
            yield item

    def _process_video(self, file: InputFile, show_progress: bool) -> FileOutcome:
        """Process a locked video. Frames with stored results skip inference, but are drawn."""
        existing, origin = self._inspect_locked_file(file)
        if existing.is_complete:
            return FileOutcome("other_worker", existing.class_counts)
        subdirectories, class_is_thing = (
            existing.stale_visualizations,
            self.model.setup.class_is_thing,
        )
        keeps_history = any(map(self.renderer.is_blurred, subdirectories))

        def read_item(indexed_frame: tuple[int, VideoFrame]) -> _FrameItem:
            item = _FrameItem(file, index=indexed_frame[0], frame=indexed_frame[1])
            result_files = file.get_frame_files(item.index)
            metadata = result_files.read_metadata()
            if (
                metadata
                and origin.matches_metadata(metadata)
                and resume.has_intact_maps(result_files, metadata)
            ):
                item.metadata = metadata
                item.result = read_result(result_files, class_is_thing, item.frame.image)
            else:
                item.image = self.model.load_pipeline().load_image(item.frame.image)
            return item

        def write_item(item: _FrameItem) -> _FrameItem:
            assert item.result
            result_files = file.get_frame_files(item.index)
            if not item.metadata:
                metadata = build_result_metadata(item.result, origin, self.model.vocabulary.ids)
                item.metadata = result_files.write_result(item.result, metadata)
                if find_changed_files(result_files, item.metadata):
                    item.result = read_result(result_files, class_is_thing, item.frame.image)
            update_label_maps(result_files, item.result)
            for subdirectory in subdirectories:
                item.visualizations[subdirectory] = self.renderer.draw_image(
                    subdirectory, item.result, item.previous_results
                )
            return item

        state = resume.ExistingResult()
        with ExitStack() as stack:
            writers = {}
            for subdirectory in subdirectories:
                writers[subdirectory] = stack.enter_context(
                    self.renderer.open_video(
                        file, subdirectory, existing.corrections_digest, state.class_counts
                    )
                )
            items = map_with_prefetch(read_item, enumerate(read_frames(file.path)))
            if show_progress:
                items = track_progress(items, file.path.name, count_frames(file.path))
            stack.enter_context(closing(items))
            tracked_items = self._track_objects(self._segment_items(items), keeps_history)
            for item in stack.enter_context(closing(map_with_prefetch(write_item, tracked_items))):
                assert item.metadata
                state.add_stored_result(
                    file.get_frame_files(item.index), item.metadata, class_is_thing
                )
                for subdirectory, image in item.visualizations.items():
                    writers[subdirectory](replace(item.frame, image=image))
        if existing.is_up_to_date:
            return FileOutcome("redrawn", state.class_counts)
        resume.save_frame_count(file, item.index + 1)
        return FileOutcome("segmented", state.class_counts)

    def _attempt_files(
        self, files: Sequence[InputFile], show_progress: bool
    ) -> Generator[_Attempt]:
        """Try each input once: all images first, then the videos."""
        if image_inputs := [file for file in files if not file.is_video]:
            yield from self._process_images(image_inputs, show_progress)
        for file in (file for file in files if file.is_video):
            outcome: FileOutcome | FileFailure | None = None
            try:
                if self.locks.try_acquire_input(file):
                    outcome = self._process_video(file, show_progress)
            except Exception as error:
                outcome = FileFailure.from_exception(file.path, error)
            yield file, outcome

    def process_files(
        self, files: Sequence[InputFile], is_subprocess: bool = False
    ) -> Generator[tuple[InputFile, FileOutcome | FileFailure]]:
        """Process inputs, then wait for and retry those that other workers had locked.

        Args:
            files: The inputs that are not complete.
            is_subprocess: Show no progress bar, and skip locked inputs instead of retrying them.

        Yields:
            Each input with its outcome or failure, after its lock is released.
        """
        show_progress = not is_subprocess
        while files:
            locked_files = []
            with closing(self._attempt_files(files, show_progress)) as attempts:
                for file, outcome in attempts:
                    if outcome is None:
                        locked_files.append(file)
                    else:
                        self.locks.release_input(file)
                        yield file, outcome
            files, show_progress = [] if is_subprocess else locked_files, False
            if files:
                self.locks.wait_for_input(files[0])
