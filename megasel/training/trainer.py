"""One rank's model and optimizer, and what an iteration does with them."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch

from megasel.config.run import Config
from megasel.config.schedules import RateSchedule
from megasel.costs.parts import with_deferrable_gradients
from megasel.device.kernels import master_dtype
from megasel.huggingface.load import load_pretrained
from megasel.model.context import ModelContext
from megasel.model.gpt import WORDS, GPTChunk
from megasel.model.weights import initialize
from megasel.parallel.fsdp import Replica
from megasel.parallel.gradients import (
    complete_gradients,
    owned_weights,
    rescale_expert_gradients,
    squared_norm,
)
from megasel.parallel.layout import Weight, buffers_of, weights_of
from megasel.parallel.mesh import Mesh
from megasel.parallel.step_gather import StepGather
from megasel.pipeline.schedule import layer_ranges
from megasel.pipeline.spans import OPTIMIZER
from megasel.pipeline.stage import Stage
from megasel.planning.job import pipeline_schedule
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Plan
from megasel.reporting.records import Routing
from megasel.runspec.learning_rate import LearningRate
from megasel.torch_private import scale_in_place
from megasel.training.batches import Batch
from megasel.training.optimizer import Optimizer
from megasel.training.progress import Progress, check_overflow
from megasel.training.replicas import make_replica
from megasel.training.routing import Routers


@dataclass(frozen=True)
class StepResult:
    """The figures of one iteration, which are the same on every rank."""

    loss: float
    grad_norm: float
    lr: float
    decoupled_lr: float | None
    loss_scale: float
    batch_size: int
    # The iteration overflowed in fp16, so the weights stayed as they were.
    skipped: bool
    # Only a model with experts has this.
    routing: Routing | None = None


class Trainer:
    """This rank's chunks of the model, with their optimizer.

    The weights start without values: call `initialize`, or load them through `weights`. Every rank
    must make the same calls.
    """

    def __init__(
        self,
        config: Config,
        context: ModelContext,
        mesh: Mesh,
        recompute: RecomputeManager,
        partial_gradients: Collection[str],
        lr_schedule: RateSchedule | None = None,
    ) -> None:
        """Build the model for the plan of `recompute`.

        `partial_gradients` names the replicated weights that work on tensor-parallel shards, whose
        gradients must be summed over those ranks. Without an `lr_schedule` the trainer has no
        optimizer, and cannot update its weights.
        """
        self.config = config
        self.mesh = mesh
        self.recompute = recompute
        self.step_gather = StepGather(mesh)
        self.progress = Progress.at_start(config.precision, lr_schedule)

        schedule_for = partial(pipeline_schedule, _with_planned_pipeline(config, recompute.plan))
        schedule = schedule_for(config.microbatches)
        self._loss_stage = schedule.stage_of(schedule.last_chunk)

        context, deferred_gradients = with_deferrable_gradients(context)
        self.chunks: dict[int, GPTChunk] = {}
        replicas = {}
        for index in schedule.chunks_of(mesh.pp.rank):
            chunk, replica = self._build_chunk(context, index)
            self.chunks[index] = chunk
            replicas[index] = replica

        self._rank_weights = _RankWeights(self.chunks.values())
        self.weights = self._rank_weights.distinct
        # With tied embeddings, the first stage and the stage with the loss both hold this weight.
        self._tied_name = None
        if config.model.tied_embeddings and self._loss_stage != 0:
            self._tied_name = WORDS
        # Over all ranks, these hold every element of the model exactly once.
        self.owned = owned_weights(self.weights, mesh, config.zero_stage > 0, self._tied_name)
        # A checkpoint also holds the buffers. These two lists are `weights` and `owned` with them.
        buffers = [buffer for chunk in self.chunks.values() for buffer in buffers_of(chunk)]
        self.stored = [*self.weights, *buffers]
        self.owned_stored = [*self.owned, *owned_weights(buffers, mesh, False, None)]
        self._routers = Routers(self.chunks.values(), config, mesh)
        self._routing: Routing | None = None
        self._weights_with_partial_gradients = self._select_partial_gradients(partial_gradients)

        if lr_schedule is not None:
            self.learning_rate = LearningRate(lr_schedule)
            # This is read from the schedule and not from the flags, since an anneal takes its rates
            # from the checkpoint.
            has_decoupled_lr = lr_schedule.decoupled_peak is not None
            apex = context.kernels.apex
            self.optimizer = Optimizer(self.weights, config.optimizer, has_decoupled_lr, apex)

        self._stage = Stage(
            replicas,
            schedule_for,
            mesh,
            context.hidden_shape,
            context.dtype,
            deferred_gradients,
            recompute,
        )
        self.spans = self._stage.spans

    def _build_chunk(self, context: ModelContext, index: int) -> tuple[GPTChunk, Replica]:
        """Build and shard a chunk on the meta device, and then allocate only this rank's part."""
        ranges = layer_ranges(self.recompute.plan.split)
        is_first = index == 0
        is_last = index == len(ranges) - 1
        with torch.device("meta"):
            chunk = GPTChunk(context, ranges[index], self.recompute, is_first, is_last)
        chunk.to(master_dtype(self.config.precision))
        replica = make_replica(chunk, self.config, self.mesh)
        chunk.allocate(self.mesh.device)
        return chunk, replica

    def _select_partial_gradients(self, names: Collection[str]) -> list[Weight]:
        """Return the weights whose gradients must be summed over the tensor-parallel ranks."""
        # With sequence parallelism, every replicated weight sees only its rank's tokens.
        shards_sequence = self.config.parallel.shards_sequence
        selected = []
        for weight in self.weights:
            is_replicated = weight.layout.dim is None
            if weight.name in names or (shards_sequence and is_replicated):
                selected.append(weight)
        return selected

    def initialize(self, warn: Callable[[str], None] = lambda _text: None) -> None:
        """Give the weights their first values: the --init-from-hf model's, or random ones."""
        pretrained = self.config.run.init_from_hf
        if pretrained is None:
            initialize(self.weights, self.config.model, self.recompute.tracker)
            return
        vocab_size = next(iter(self.chunks.values())).context.vocab_size
        with self.mesh.failing_together():
            load_pretrained(self.weights, pretrained, self.config.model, vocab_size, warn)

    def count_parameters(self) -> int:
        """Return the number of parameters in the whole model, without the vocabulary's padding."""
        stage_count = 0
        for weight in self.weights:
            is_counted_on_first_stage = weight.name == self._tied_name and self.mesh.pp.rank > 0
            if not is_counted_on_first_stage:
                stage_count += math.prod(weight.layout.shape)
        # A layout has the whole weight's shape, so one rank of each stage counts for the stage.
        by_stage = self.mesh.gather_numbers([stage_count])[:, 0, 0]
        return int(by_stage.sum())

    @property
    def batch_size(self) -> int:
        """Return the global batch size of the next iteration."""
        return self.config.batch_sizes.at(self.progress.consumed_samples)

    def step(self, batch: Batch) -> StepResult:
        """Train on one global batch."""
        loss, grad_norm = self.compute_gradients(batch)
        return self.update(loss, grad_norm)

    def compute_gradients(self, batch: Batch) -> tuple[float, float]:
        """Run forward and backward, and return the global batch's mean loss and gradient norm."""
        scale = self._gradient_scale
        per_token = self.config.loss.calculate_per_token_loss
        self._rank_weights.refresh_copies()
        loss = self._stage.train(batch.microbatches(scale, per_token))
        self._rank_weights.collect_gradients()
        complete_gradients(
            self.weights, self._weights_with_partial_gradients, self.mesh, self._tied_name
        )
        rescale_expert_gradients(self.weights, self.mesh)
        own_squared_norm = squared_norm(self.owned)
        self._routing = self._routers.collect(len(batch.samples))

        # Without experts, these reads are the iteration's only wait for the device. Only one stage
        # has a loss.
        own_loss = 0.0 if loss is None else loss.item()
        own_unmasked_share = batch.unmasked_share if per_token else 1.0
        gathered = self.step_gather.take([own_loss, own_squared_norm.item(), own_unmasked_share])
        losses, squared_norms, unmasked_shares = gathered.unbind(-1)
        self.recompute.finish_iteration(self.mesh)

        # A per-token loss was divided by the number of all tokens, because it is known only now
        # how many of them the other data-parallel ranks have masked.
        unmasked_share = self._mean_over_replicas(unmasked_shares) or 1.0
        if unmasked_share != 1:
            gradients = [weight.local_gradient for weight in self.weights]
            scale_in_place(gradients, 1 / unmasked_share)

        mean_loss = self._mean_over_replicas(losses)
        grad_norm = squared_norms.sum().sqrt().item()
        return mean_loss / (scale * unmasked_share), grad_norm / (scale * unmasked_share)

    def update(self, loss: float, grad_norm: float) -> StepResult:
        """Take the optimizer's step with the gradients, or skip it if they overflowed in fp16."""
        precision = self.config.precision
        progress = self.progress
        overflowed = not (math.isfinite(loss) and math.isfinite(grad_norm))
        result = StepResult(
            loss=loss,
            grad_norm=grad_norm,
            lr=self.learning_rate.at(progress.trained_samples),
            decoupled_lr=self.learning_rate.decoupled_at(progress.trained_samples),
            loss_scale=progress.loss_scale,
            batch_size=self.batch_size,
            skipped=overflowed,
            routing=self._routing,
        )
        if overflowed:
            check_overflow(precision, progress, loss, grad_norm)
        else:
            # One multiplication both clips the gradients and takes the loss scale out of them.
            factor = self._clipping_factor(grad_norm) / self._gradient_scale
            steps_so_far = progress.optimizer_steps
            with self.spans.of(OPTIMIZER):
                self.optimizer.step(steps_so_far, result.lr, result.decoupled_lr, factor)
            self._routers.update_biases(self._routing)
        self.optimizer.drop_gradients()
        progress.count_iteration(result.batch_size, overflowed)
        progress.adjust_loss_scale(precision, overflowed)
        return result

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean loss over all unmasked tokens of the batches, without dropout."""
        batch_losses = []
        batch_unmasked_shares = []
        self._rank_weights.refresh_copies()
        for batch in batches:
            loss = self._stage.evaluate(batch.microbatches(1.0, per_token=True))
            if loss is not None:
                batch_losses.append(loss)
            batch_unmasked_shares.append(batch.unmasked_share)
        self._stage.finish_evaluation()

        own_loss = torch.stack(batch_losses).mean().item() if batch_losses else 0.0
        gathered = self.mesh.gather_numbers([own_loss, statistics.fmean(batch_unmasked_shares)])
        losses, unmasked_shares = gathered.unbind(-1)
        return self._mean_over_replicas(losses) / (self._mean_over_replicas(unmasked_shares) or 1.0)

    def _mean_over_replicas(self, by_rank: torch.Tensor) -> float:
        """Return the mean on the loss's stage of numbers indexed [stage, replica, tensor rank]."""
        return by_rank[self._loss_stage, :, 0].mean().item()

    def _clipping_factor(self, grad_norm: float) -> float:
        limit = self.config.optimizer.clip_grad
        return min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0

    @property
    def _gradient_scale(self) -> float:
        """Return the factor by which this rank multiplies the loss of its share of the batch.

        A replica's loss is a mean over its own tokens, so each token weighs more the more replicas
        there are. Under fp16 that is divided out, or the layout would decide which steps overflow.
        """
        if not self.config.precision.fp16:
            return 1.0
        return self.progress.loss_scale * (self.progress.loss_scale_factor / self.config.replicas)


def _with_planned_pipeline(config: Config, plan: Plan) -> Config:
    """Return the flags with the plan's schedule and split in place of --pipeline-schedule auto."""
    if config.parallel.pipeline_schedule != "auto":
        return config
    return replace(config, parallel=config.parallel.as_planned(plan.schedule, plan.split))


class _RankWeights:
    """The weights of a rank's chunks, of which two may need the same tied embedding.

    FSDP2 cannot give two chunks one parameter, so the later chunk works on a copy.
    """

    def __init__(self, chunks: Iterable[GPTChunk]) -> None:
        originals: dict[str, Weight] = {}
        self._originals_and_copies: list[tuple[Weight, Weight]] = []
        for chunk in chunks:
            for weight in weights_of(chunk):
                if weight.name in originals:
                    self._originals_and_copies.append((originals[weight.name], weight))
                else:
                    originals[weight.name] = weight
        # Only these have optimizer state, and a place in a checkpoint.
        self.distinct = list(originals.values())

    def refresh_copies(self) -> None:
        """Give each copy the current values of its original, before a forward pass."""
        for original, copy in self._originals_and_copies:
            copy.local.copy_(original.local)

    def collect_gradients(self) -> None:
        """Move each copy's gradient to its original, after the backward passes."""
        for original, copy in self._originals_and_copies:
            original.local_gradient.add_(copy.local_gradient)
            copy.parameter.grad = None
