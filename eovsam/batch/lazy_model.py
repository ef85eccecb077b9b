"""A batch job's model, loaded only if an input needs inference.

Deciding whether a result is up to date requires the fingerprint of the weights, and so a loaded
model. The setup cache stores that information in the output directory, so that a repeated command
neither loads the model nor imports PyTorch.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from eovsam import __version__
from eovsam.export.result_files import write_bytes
from eovsam.structures.vocabulary import Vocabulary

if TYPE_CHECKING:  # these import PyTorch
    from eovsam.checkpoint.concept_bank.bank import ConceptBank
    from eovsam.inference.pipeline import Pipeline
    from eovsam.inference.predictors.base import Predictor

BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
SETUP_CACHE_PATH = Path("segments", ".eovsam-setup")  # relative to the output directory
HIGH_RECALL_THRESHOLD_RATIO = 0.5  # to the default threshold


def _compute_digest(*values: object) -> str:
    """Hash the reprs of `values` with the package version, since releases differ in results."""
    return hashlib.sha256(ascii((__version__, *values)).encode()).hexdigest()[:16]


def _stat_files(path: Path) -> list[tuple[str, int, int, int]]:
    """Return (name, size, mtime, ctime) for the file `path`, or for each file directly in it."""
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = ((file.name, file.stat()) for file in paths if file.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


@dataclass(frozen=True)
class SegmentOptions:
    """The options of `eovsam segment` that affect its results, before defaults are resolved.

    Attributes:
        vocabulary: The classes, or None if `bank` provides them.
        bank: Location of a concept bank.
        model: Model name, path or hub id. None selects the bank's model, or `lite`.
        size: Longer side of the network input, in pixels. None selects the bank's or the model's.
        precision: Numeric precision of inference.
        protocol: "release" reproduces the authors' code.
        compile: Compile the network.
        frozen: Local path of each frozen model, by name.
        exhaustive: Assign a class to every pixel.
        instances: Also run the instance task.
        tile: Tile size in pixels, or None for no tiling.
        threshold: Minimum object score. None selects the model's default.
        min_area: Minimum object area in pixels.
        multiscale: Also run on crops. None follows `high_recall`.
        high_recall: Default to `multiscale`, and to a lower `threshold`.
    """

    vocabulary: Vocabulary | None
    bank: str | None = None
    model: str | None = None
    size: int | None = None
    precision: str = "auto"
    protocol: Literal["default", "release"] = "default"
    compile: bool = False
    frozen: Mapping[str, str] = field(default_factory=dict)
    exhaustive: bool = False
    instances: bool = False
    tile: int | None = None
    threshold: float | None = None
    min_area: int = 0
    multiscale: bool | None = None
    high_recall: bool = False

    def compute_cache_key(self) -> str:
        """Compute the key of the setup cache.

        Returns:
            A hash of the options, and of the size and timestamps of the local files they name.
        """
        sources = [self.model, self.bank, *self.frozen.values()]
        if self.bank and ".pt:" in self.bank:  # FILE.pt:KEY selects an entry of the file
            sources.append(self.bank.partition(".pt:")[0] + ".pt")
        paths = (Path(source).expanduser() for source in sources if source)
        return _compute_digest(self, *map(_stat_files, (BUNDLED_WEIGHTS_DIRECTORY, *paths)))


@dataclass(frozen=True)
class ModelSetup:
    """What a job needs from its model for everything except inference.

    Attributes:
        settings_digest: Hash of everything that a result depends on, except the input file.
        vocabulary: The classes.
        class_is_thing: Whether each class is a thing, as resolved by the model.
    """

    settings_digest: str
    vocabulary: Vocabulary
    class_is_thing: tuple[bool, ...]


class LazyModel:
    """Loads the inference pipeline on first use.

    Args:
        options: The model and inference options.
        device: Device name. None selects a GPU if there is one.
        predictor: An already loaded model to use instead of `options.model`.
    """

    def __init__(
        self, options: SegmentOptions, device: str | None = None, predictor: Predictor | None = None
    ) -> None:
        self.options, self.device, self._predictor = options, device, predictor
        # Computed before any file is read, so that a concurrent change invalidates the cache.
        self._cache_key = options.compute_cache_key()
        self._setup: ModelSetup | None = None
        self._pipeline: Pipeline | None = None

    @cached_property
    def _classes(self) -> Vocabulary | ConceptBank:
        if self.options.vocabulary is not None:
            return self.options.vocabulary
        from eovsam.checkpoint.concept_bank.bank import ConceptBank

        return ConceptBank.load(self.options.bank or "")

    @property
    def vocabulary(self) -> Vocabulary:
        """The classes. This may load the concept bank, but never the model."""
        if self._setup:
            return self._setup.vocabulary
        return self._classes if isinstance(self._classes, Vocabulary) else self._classes.vocabulary

    @property
    def is_loaded(self) -> bool:
        """Whether the pipeline has been loaded."""
        return self._pipeline is not None

    @property
    def setup(self) -> ModelSetup:
        """The loaded model's setup, or else the cached one. With neither, this loads the model."""
        if self._setup is None:
            self.load_pipeline()
        assert self._setup
        return self._setup

    def _load_predictor(self) -> Predictor:
        from eovsam.api import Segmenter
        from eovsam.checkpoint.stored_model import find_bundled_model

        options, name, size = self.options, self.options.model, self.options.size
        if not isinstance(self._classes, Vocabulary):
            size = self._classes.header.size if size is None else size
            name = name or find_bundled_model(self._classes.header.model)
        return Segmenter.from_pretrained(
            "lite" if name is None else name,
            device=self.device,
            size=size,
            precision=options.precision,
            protocol=options.protocol,
            compile=options.compile,
            frozen=options.frozen,
        ).predictor

    def load_pipeline(self) -> Pipeline:
        """Load the model and encode the classes on the first call, and update `setup`.

        Returns:
            The same pipeline on every call.

        Raises:
            InputError: An option is invalid.
            WeightsError: The weights cannot be loaded.
        """
        if self._pipeline:
            return self._pipeline
        from eovsam.inference.decoders import OpenSetDecoder
        from eovsam.inference.pipeline import Pipeline
        from eovsam.inference.prediction import MAP_TASKS, TASKS
        from eovsam.inference.tiling import check_tile_size

        options, classes = self.options, self._classes
        check_tile_size(options.tile)
        predictor = self._predictor or self._load_predictor()
        decoder = predictor.prepare(classes, options.exhaustive)
        threshold, multiscale = options.threshold, bool(options.multiscale)
        if options.high_recall and isinstance(decoder, OpenSetDecoder):  # others label every pixel
            multiscale = options.multiscale is not False
            if threshold is None:
                default = Pipeline(predictor, decoder).options.candidate_threshold
                threshold = HIGH_RECALL_THRESHOLD_RATIO * default
        self._pipeline = Pipeline(
            predictor,
            classes,
            exhaustive=options.exhaustive,
            tasks=TASKS if options.instances else MAP_TASKS,
            tile=options.tile,
            threshold=threshold,
            min_area=options.min_area,
            multiscale=multiscale,
        )
        # Every result stores this digest: changing these values or their nesting outdates them all.
        fingerprint = predictor.get_fingerprint()
        settings_digest = _compute_digest(
            (fingerprint, predictor.size, predictor.precision_name, predictor.protocol),
            classes if isinstance(classes, Vocabulary) else classes.compute_fingerprint(),
            (options.exhaustive, options.instances, options.tile),
            (threshold, options.min_area, multiscale),
        )
        class_is_thing = tuple(map(bool, self._pipeline.decoder.categories.class_is_thing))
        self._setup = ModelSetup(settings_digest, self.vocabulary, class_is_thing)
        return self._pipeline

    def load_setup_cache(self, output_directory: Path) -> None:
        """Set `setup` from the cache, if the last run had the same options and model files.

        Args:
            output_directory: The job's output directory. A missing or corrupt cache is ignored.
        """
        with suppress(OSError, ValueError, LookupError, TypeError):
            entry = json.loads((output_directory / SETUP_CACHE_PATH).read_bytes())[self._cache_key]
            fields = entry["vocabulary"]
            vocabulary = Vocabulary(
                tuple(map(tuple, fields["synonyms"])),
                tuple(fields["is_thing"]),
                tuple(fields["labels"]),
                fields["ids"] and tuple(fields["ids"]),
            )
            self._setup = ModelSetup(entry["settings"], vocabulary, tuple(entry["is_thing"]))

    def save_setup_cache(self, output_directory: Path) -> None:
        """Store `setup` for the next run, if the model was loaded.

        Args:
            output_directory: The job's output directory. Write errors are ignored.
        """
        if not self.is_loaded:
            return
        entry = {
            "settings": self.setup.settings_digest,
            "vocabulary": asdict(self.setup.vocabulary),
            "is_thing": self.setup.class_is_thing,
        }
        with suppress(OSError):
            data = json.dumps({self._cache_key: entry}).encode()
            write_bytes(output_directory / SETUP_CACHE_PATH, data)
