"""A few training steps under given flags, with whole weights and gradients to compare."""

import os
from contextlib import closing
from dataclasses import dataclass, field

import torch

from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.data.sampling.samples import MockSamples
from megasel.device.kernels import choose_kernels
from megasel.model.context import ModelContext
from megasel.parallel.joining import process_group
from megasel.parallel.mesh import build_mesh
from megasel.pipeline.schedule import even_split
from megasel.planning.job import trace_model
from megasel.recompute.plan import LayerPlan, Plan
from megasel.runspec.spec import resolve
from megasel.runspec.start import StartState
from megasel.training import setup
from megasel.training.batches import BatchReader
from megasel.training.packing import Packing
from megasel.training.planner import RunPlanner
from tests.ranks import on_ranks, words

# The vocabulary divides by nothing, and the sequence ends in a partial block of queries.
TINY = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 72 --micro-batch-size 2 "
    "--global-batch-size 8 --mock-data --vocab-size 101 --make-vocab-size-divisible-by 16 "
    "--distributed-backend gloo --distributed-timeout-minutes 2 --eval-iters 0 "
)
LLAMA = (
    " --normalization RMSNorm --swiglu --ffn-hidden-size 48 --position-embedding-type rope "
    "--group-query-attention --num-query-groups 2 --disable-bias-linear "
    "--untie-embeddings-and-output-weights "
)
GEMMA = (
    " --normalization RMSNorm --geglu --openai-gelu --ffn-hidden-size 48 --disable-bias-linear "
    "--position-embedding-type rope --group-query-attention --num-query-groups 1 --qk-layernorm "
    "--norm-placement sandwich --apply-layernorm-1p --embedding-multiplier 3 --softmax-scale 0.2 "
    "--window-size 5,0 --window-attn-skip-freq 2 --window-rotary-base 50 "
)
OLMO = LLAMA + "--norm-placement post --qk-layernorm --qk-layernorm-scope projection "
PACKED = " --reset-attention-mask --reset-position-ids --eod-mask-loss "
# Mock data has these ids often. PAD is masked only under --allow-ambiguous-pad-tokens.
EOD = 5
PAD = 9
TP2 = " --tensor-model-parallel-size 2 "
TP4 = " --tensor-model-parallel-size 4 "
CP2 = " --context-parallel-size 2 "
CP4 = " --context-parallel-size 4 "
PIECES = " --mlp-chunks-for-training 5 "
SP = " --sequence-parallel "
PP2 = " --pipeline-model-parallel-size 2 "
PP3 = " --pipeline-model-parallel-size 3 "
INTERLEAVED = PP2 + " --num-layers-per-virtual-pipeline-stage 1 "
ZERO_BUBBLE = " --pipeline-schedule zero-bubble "
V = " --pipeline-schedule v "
SHARDED = " --use-distributed-optimizer "
ZERO2 = " --data-parallel-sharding-strategy optim_grads "
ZERO3 = " --data-parallel-sharding-strategy optim_grads_params "
UNFUSED = " --attention-backend unfused "
SELECTIVE = " --recompute-granularity selective "


@dataclass
class Case:
    """The flags of one trainer, and what a test changes about it."""

    flags: str
    # Each layer's plan, instead of what the flags would choose.
    layers: list | None = None
    steps: int = 2
    # Called with the trainer before its first step.
    prepare: object = None
    # Makes the Kernels, instead of those that the device would get.
    kernels: object = None


@dataclass
class Steps:
    """What a case's steps computed."""

    losses: list = field(default_factory=list)
    grad_norms: list = field(default_factory=list)
    # The gradients are those of the first step, and the weights those after the last.
    gradients: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    activation_bytes: int = 0
    routings: list = field(default_factory=list)


def build_trainer(config, device, layers=None, kernels=None, mesh=None):
    """Return a new run's trainer, made by the product's builder, with its weights initialised.

    `layers` replace the plan that the flags would choose. Where there is nothing to choose, the
    model is not traced and timed either, since that would be most of a test's time.
    """
    spec = resolve(config, StartState())
    mesh = mesh or build_mesh(config, device)
    kernels = kernels() if kernels else choose_kernels(config, device)
    context = ModelContext.on_mesh(config, config.tokenizer.vocab_size, mesh, kernels)
    count = config.model.num_layers
    chunks = mesh.pp.size * config.chunks_per_stage
    partial_gradients = ()
    if layers or (config.recompute.mode == "none" and not config.parallel.pipeline_layer_split):
        plan = Plan(tuple(layers or [LayerPlan()] * count), even_split(count, chunks))
    else:
        prediction = RunPlanner(config, context, mesh, detect_launch(os.environ)).prediction
        plan = prediction.plan
        partial_gradients = prediction.graphs.partial_gradients
    if config.model.qk_layernorm and not partial_gradients:
        partial_gradients = trace_model(config, context.vocab_size, "cpu").partial_gradients
    trainer = setup.build_trainer(spec, context, mesh, plan, partial_gradients)
    trainer.initialize()
    return trainer


def mock_samples(config):
    return MockSamples(10_000, config.model.seq_length, config.tokenizer.vocab_size, 0, 0)


def reader_for(trainer):
    config = trainer.config
    packing = Packing(config.loss, EOD, PAD if config.loss.allow_ambiguous_pad_tokens else None)
    return closing(BatchReader(mock_samples(config), packing, config, trainer.mesh))


def _with_trainers(function, cases):
    launch = detect_launch(os.environ)
    configs = [parse_config(words(case.flags), launch.world_size) for case in cases]
    # Cases of one layout share a mesh, since the threads of hundreds of groups would slow them all.
    meshes = {}
    results = []
    with process_group(configs[0], launch) as device:
        for case, config in zip(cases, configs, strict=True):
            layout = (
                config.parallel.tp,
                config.parallel.cp,
                config.parallel.pp,
                config.zero_stage > 0,
                config.uses_fsdp,
                config.model.num_experts and config.expert_ranks,
            )
            trainer = build_trainer(config, device, case.layers, case.kernels, meshes.get(layout))
            meshes[layout] = trainer.mesh
            if case.prepare:
                case.prepare(trainer)
            results.append(function(trainer, case))
    return results


def with_trainers(ranks, function, cases, **options):
    """Call `function(trainer, case)` for all cases in one launch. Results are [case][rank]."""
    cases = [Case(case) if isinstance(case, str) else case for case in cases]
    return list(zip(*on_ranks(ranks, _with_trainers, function, cases, **options), strict=True))


def pieces_of(trainer, tensor_of, weights=None):
    return [
        (weight.name, weight.layout.shape, offset, piece.cpu().clone())
        for weight in weights or trainer.weights
        for offset, piece in weight.pieces(tensor_of(weight))
    ]


def assemble(pieces):
    """Return whole tensors. Ranks that hold the same element must hold the same bits."""
    whole = {}
    seen = {}
    for name, shape, offset, piece in pieces:
        whole.setdefault(name, torch.zeros(shape, dtype=piece.dtype))
        seen.setdefault(name, torch.zeros(shape, dtype=torch.bool))
        block = tuple(slice(at, at + size) for at, size in zip(offset, piece.shape, strict=True))
        again = seen[name][block]
        assert torch.equal(whole[name][block][again], piece[again]), f"copies of {name} differ"
        whole[name][block] = piece
        seen[name][block] = True
    assert all(mask.all() for mask in seen.values())
    return whole


def _take_steps(trainer, case):
    steps = Steps()
    with reader_for(trainer) as reader:
        for step in range(case.steps):
            loss, norm = trainer.compute_gradients(reader.read(trainer.progress.consumed_samples))
            if step == 0:
                steps.gradients = pieces_of(trainer, lambda weight: weight.local_gradient)
            steps.routings.append(trainer.update(loss, norm).routing)
            steps.losses.append(loss)
            steps.grad_norms.append(norm)
    steps.weights = pieces_of(trainer, lambda weight: weight.local, trainer.stored)
    steps.activation_bytes = trainer.recompute.activation_bytes
    return steps


def take_steps(ranks, cases, **options):
    """Train each case on `ranks` ranks, and return its `Steps` with whole tensors."""
    merged = []
    for by_rank in with_trainers(ranks, _take_steps, cases, **options):
        first = by_rank[0]
        assert all((s.losses, s.grad_norms) == (first.losses, first.grad_norms) for s in by_rank)
        gradients = assemble(piece for steps in by_rank for piece in steps.gradients)
        weights = assemble(piece for steps in by_rank for piece in steps.weights)
        most = max(steps.activation_bytes for steps in by_rank)
        merged.append(
            Steps(first.losses, first.grad_norms, gradients, weights, most, first.routings)
        )
    return merged


def identical(one, other):
    """Return whether two `Steps` have the same losses, gradients and weights, bit for bit."""
    tensors = [(one.gradients, other.gradients), (one.weights, other.weights)]
    return (one.losses, one.grad_norms) == (other.losses, other.grad_norms) and all(
        a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
        for a, b in tensors
    )
