"""Training one network on one split, from its initial weights to its finished bundle."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from ignite.engine import Events

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.fine_tuning import FACTOR_KEY, RATE_KEYS, read_rate_factor, select_rate_factor
from hybridseg.config.initial_weights import InitialWeights
from hybridseg.config.repetition import OriginalRun
from hybridseg.config.stored_values import get_run_values
from hybridseg.config.training_setup import TrainingSetup, prepare_images
from hybridseg.config.variant import summarize_network
from hybridseg.data.cache import Cache
from hybridseg.data.case import Case
from hybridseg.data.split_record import SplitRecord
from hybridseg.errors import UserError, format_list
from hybridseg.hardware import is_on_mps
from hybridseg.inference.evaluator import count_outputs
from hybridseg.integrity.leakage import Partition, remove_leaks, restore_split
from hybridseg.integrity.verification import find_unlearnt_classes
from hybridseg.io.weights import WEIGHTS, load_weights
from hybridseg.runs.bundle import Record, RunBundle
from hybridseg.runs.checkpoints import Checkpoints
from hybridseg.runs.directory import list_resumable_runs
from hybridseg.runs.metadata import fit_run_distribution, fit_run_ranges, read_metadata
from hybridseg.training.handlers import TensorBoardHandler
from hybridseg.training.outcome import TrainingOutcome, attach_step_timer
from hybridseg.training.trainer import SCORE, Trainer
from hybridseg.workflows.selection import Selector, get_user_keys

log = logging.getLogger(__name__)

CARD_INTERVAL = 5  # Epochs between updates of an unfinished run's card.
# A newer bundle may improve these. A resumed run keeps its own, and its weights do not use them.
INFERENCE_ONLY = {"inferer", "qualities"}
DATA_DEPENDENT = {"labels", "pairs", "normalisation"}  # An entry more is a change here.

Observer = Callable[[Trainer, Config], None]


@dataclass(frozen=True)
class TrainingJob:
    """What the runs of one command share.

    Attributes:
        test: the identified test cases.
        repeats_run: the result of ``is_repetition``.
        selector: None if this command selects no postprocessing.
        observer: called before each run, to attach handlers that the run does not store.
    """

    setup: TrainingSetup
    cache: Cache
    initial: InitialWeights
    test: list[Case]
    repeats_run: bool
    selector: Selector | None = None
    observer: Observer | None = None

    def run(
        self, config: Config, directory: Path, partition: Partition, start_time: float
    ) -> tuple[RunBundle, Record]:
        """Train one network, or resume it. Return its bundle and the record of the kept epoch."""
        original = OriginalRun(config, config.bundle / directory.relative_to(config["output_dir"]))
        train, validation, split = self._select_cases(directory, partition, original)
        progress = original.read_progress(train) if self.repeats_run else ()
        bindings = {"train#dataset#data": tuple(train), "validate#dataset#data": tuple(validation)}
        config = config.bind(
            bindings | ({"train#trainer#recorded_progress": progress} if progress else {})
        )

        torch.manual_seed(config["seed"])
        output_count = _count_outputs(config, train[0]["channels"])
        is_resumed = bool(list_resumable_runs([directory]))
        pretrained_models = self.initial.apply(config["network"], config, is_resumed)
        if not ranks.is_rank_zero():  # The same weights, but other dropout.
            torch.manual_seed(config["seed"] + 2**16 * ranks.get_rank())
        trainer: Trainer = config["train#trainer"]
        trainer.started = start_time
        get_step_seconds = attach_step_timer(trainer)

        rate_factor = self._get_rate_factor(config, directory if is_resumed else None, original)
        trainer.learning_rate.scale_rates(rate_factor)
        bundle = self._build_bundle(
            config, directory, split, pretrained_models, output_count, rate_factor
        )
        data_digest = _hash_cases(train) + _hash_cases(validation)
        settings = bundle.values | {
            "images and labels": data_digest,
            "init_from": self.initial.digest,
        }
        free_keys = INFERENCE_ONLY - config.overridden | {"select_postprocessing"}
        checkpoints = Checkpoints(
            directory,
            settings,
            free_keys,
            split.serialize_for_weights(),
            config.overridden | DATA_DEPENDENT,
        )
        if (state := checkpoints.load_trainer_state()) is not None:
            trainer.restore(state)
        if trainer.finished:
            log.info("This training has already finished.")
        else:
            if warnings := prepare_images(config, self.cache, validation):
                log.warning(format_list("Check these", warnings))
            if self.selector:
                self.selector.attach(trainer, config, validation)
            if self.observer:
                self.observer(trainer, config)
            _run_trainer(trainer, bundle, checkpoints, is_resumed)
        kept = trainer.kept
        if selector := self.selector:
            network, is_last = config["network"], kept is trainer.history[-1]
            restore = None if is_last else partial(load_weights, directory / WEIGHTS, network)
            selector.score_cases(config, validation, network, restore)
            if selector.directory == directory:  # Before the run is marked as finished.
                ranks.run_on_rank_zero(lambda: selector.finish(bundle.values))
        ranks.run_on_rank_zero(
            lambda: bundle.describe(trainer.history, kept, True, get_step_seconds())
        )
        score = f", with validation Dice {kept[SCORE]:.4f}" if SCORE in kept else ""
        log.info(
            f"Kept the weights of epoch {kept['epoch']}{score}. The trained bundle is {directory}"
        )
        return bundle, kept

    def _select_cases(
        self, directory: Path, partition: Partition, original: OriginalRun
    ) -> tuple[list[Case], list[Case], SplitRecord]:
        """Return the training cases, validation cases and record of the run in ``directory``."""
        stored, ancestry = SplitRecord.load(directory), self.initial.record
        all_cases = self.setup.train + self.setup.validation
        restored = restore_split(stored, all_cases) if stored.legacy_split else None
        train, validation = restored or remove_leaks(*partition, self.test, ancestry)
        if (
            self.repeats_run
            and not restored
            and (repeated := original.restore_partition(train, validation))
        ):
            train, validation = remove_leaks(*repeated, self.test, ancestry)
        record = SplitRecord.from_cases(train, validation, self.setup.set_aside, ancestry)
        return train, validation, replace(record, legacy_split=restored is not None)

    def _get_rate_factor(
        self, config: Config, resumed_run: Path | None, original: OriginalRun
    ) -> float:
        """Return the factor of the run that is resumed or repeated, or else select one."""
        is_exact_repetition = self.repeats_run and not config.overridden & RATE_KEYS
        earlier_run = resumed_run or (original.directory if is_exact_repetition else None)
        recorded_factor = read_rate_factor(earlier_run)
        return recorded_factor or select_rate_factor(
            config, self.initial, config["train#dataset#data"]
        )

    def _build_bundle(
        self,
        config: Config,
        directory: Path,
        split: SplitRecord,
        pretrained_models: list[str],
        output_count: int,
        rate_factor: float,
    ) -> RunBundle:
        train, parent = config["train#dataset#data"], self.initial.parent
        cases, own_metadata = self.setup.train + self.setup.validation, read_metadata(config.bundle)
        initial_weights = self.initial.describe()
        return RunBundle(
            directory,
            config.bundle,
            get_run_values(config),
            split,
            parent,
            self.setup.plan,
            self.setup.modalities,
            initial_weights=initial_weights and initial_weights | {FACTOR_KEY: rate_factor},
            pretrained_models=pretrained_models,
            network=summarize_network(config.values, config["network"]),
            user_metadata={k: v for k, v in config.metadata.items() if v != own_metadata.get(k)},
            keep_best=config["train#trainer"].keep_best,
            out_channels=output_count,
            unlearnt=find_unlearnt_classes(train, config["train#dataset"].classes),
            ranges=fit_run_ranges(cases, parent),
            planned_step_count=_get_planned_step_count(config),
            label_encoding=self.setup.encoding,
            distribution=fit_run_distribution(cases, parent),
            user_keys=get_user_keys(config),
        )


def _count_outputs(config: Config, channel_count: int) -> int:
    output_count = count_outputs(config["network"], channel_count, config["patch_size"])
    if max(output_count, 2) != len(config["labels"]):
        raise UserError(
            f"The network has {output_count} outputs, and the data {len(config['labels'])} "
            'classes. In network_def, give the number of classes as "$len(@labels)".'
        )
    return output_count


def _get_planned_step_count(config: Config) -> int | None:
    """Return the number of steps that the bundle of a training config sizes its network for."""
    if recorded := TrainingOutcome.from_metadata(config.metadata).planned_step_count:
        return recorded
    if "planner" in config.values:
        return getattr(config["planner"], "planned_step_count", None)
    return (config.template["epochs"] or 0) * config.template["steps_per_epoch"] or None


def _run_trainer(
    trainer: Trainer, bundle: RunBundle, checkpoints: Checkpoints, is_resumed: bool
) -> None:
    rank_count = ranks.get_world_size()
    device = "mps" if is_on_mps(trainer.network) else trainer.state.device
    log.info(f"The network is {bundle.network}.")
    log.info(
        f"{f'Resuming at step {trainer.state.iteration}' if is_resumed else 'Training'} with "
        f"{len(bundle.split.train)} images, and {len(bundle.split.validation)} for validation, on "
        f"{device} in {str(trainer.dtype).removeprefix('torch.')}"
        f"{f', with {rank_count} ranks' * (rank_count > 1)}. "
        f"Classes: {', '.join(f'{i} {name}' for i, name in bundle.values['labels'].items())}."
    )
    if not is_resumed:
        checkpoints.save(trainer)  # From here on, the directory is known as this training's.
    ranks.run_on_rank_zero(bundle.create)

    def update_card() -> None:
        interval = bundle.values["val_interval"] or CARD_INTERVAL
        if trainer.state.epoch % interval == 0 and not trainer.finished:
            ranks.run_on_rank_zero(lambda: bundle.describe(trainer.history, trainer.kept, False))

    # First, as TensorBoard's thread meets a full disk with a traceback.
    checkpoints.attach(trainer)
    if ranks.is_rank_zero():
        TensorBoardHandler(bundle.directory / "logs").attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, update_card)
    with checkpoints.saving_on_signals():
        trainer.run()


def _hash_cases(cases: list[Case]) -> str:
    digests = "".join(case["digest"] + case["label_digest"] for case in cases)
    return hashlib.sha256(digests.encode()).hexdigest()[:10]
