"""Putting a model's blocks under a budget, and taking them out again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parameter import is_lazy

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.activation_budget import ActivationBudget
from megasel.recompute.capture.blocks import (
    BlockChoice,
    choose_blocks,
    find_outer_modules,
    find_output_layer,
)
from megasel.recompute.capture.calls import Block, Call
from megasel.recompute.capture.compiled import BlockOverride, CompiledForward
from megasel.recompute.capture.head.layer import HeadCall, run_output_layer
from megasel.recompute.capture.head.lazy import LazyTensor, with_real_tensors
from megasel.recompute.capture.levels import OpRanker
from megasel.recompute.capture.memory_budget import MemoryBudget, Size
from megasel.recompute.capture.meter import bytes_of, remove_orphaned_modes
from megasel.recompute.capture.overrides import (
    CheckpointingTakeover,
    EagerOverride,
    EntryHook,
    Override,
)
from megasel.recompute.capture.report import format_report
from megasel.recompute.capture.tokenwise import TokenwiseParts
from megasel.sizes import DEFAULT_ACTIVATION_BUDGET, parse_size
from megasel.torch_private import (
    REPLICATE_METHOD,
    has_saved_tensors_hooks,
    is_in_backward,
    is_in_functorch,
    uncompiled,
)

REMOVED = "megasel: removed from the model"


class SelectiveRecompute:
    """The handle that `selective_recompute` returns. Print it to see the plan."""

    def __init__(
        self,
        model: nn.Module,
        activation_budget: float | None,
        memory_budget: int | str | None,
        blocks: BlockChoice,
        verify: bool,
        exact: bool,
        lazy_logits: bool,
    ) -> None:
        # All checks come first, so that a refused model stays as it was.
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        size = _parse_memory_budget(activation_budget, memory_budget)
        share = _parse_activation_budget(activation_budget)
        if not isinstance(exact, bool):
            raise TypeError(f"exact must be True or False, not {exact!r}")
        block_names = _usable_blocks(model, blocks)

        remove_orphaned_modes()
        self._model = model
        self._budget = (
            ActivationBudget(share) if size is None else MemoryBudget.for_model(model, size, exact)
        )
        self._is_exact = exact
        self._has_lazy_logits = lazy_logits
        self._blocks: list[Block] = []
        # The latest call of the output layer, for the report.
        self._head: HeadCall | None = None
        # The widest layer gives logits only if it comes after the blocks, and feeds none of them.
        self._is_after_blocks = False
        self._feeds_blocks = False
        self._takeover = CheckpointingTakeover()
        # The modules on which transformers may turn its checkpointing on.
        self._checkpointable: list[nn.Module] = []
        # All that `remove` has to undo.
        self._changes: list[Override | EntryHook] = []
        self._override_blocks(block_names, verify, model_depth=len(block_names))
        self._hook_enclosing_modules(block_names)
        output_layer = find_output_layer(model, block_names)
        if output_layer is not None:
            self._override_output_layer(output_layer)
        if size is not None and blocks is None:
            planned = [*block_names, *filter(None, [output_layer])]
            self._override_blocks(find_outer_modules(model, planned), verify, model_depth=0)

    def remove(self) -> None:
        """Give the model its own forward methods back, and its own checkpointing."""
        while self._changes:
            self._changes.pop().remove()
        self._takeover.remove()
        if isinstance(self._budget, MemoryBudget):
            self._budget.remove_model(self._model)

    def __str__(self) -> str:
        return format_report(self._budget, self._blocks, self._head) if self._changes else REMOVED

    __repr__ = __str__

    def __reduce__(self) -> tuple:
        """Become a string when copied or pickled, since a copy of the model is a plain model."""
        return str, (REMOVED,)

    def _override_blocks(
        self, block_names: dict[nn.Module, str], verify: bool, model_depth: int
    ) -> None:
        """Send the forward calls of every block through `_call_block`."""
        rankers_by_kind = defaultdict[tuple, OpRanker](OpRanker)
        for module, name in block_names.items():
            block = Block(name, rankers_by_kind[_kind_of(module)], verify, model_depth)
            self._blocks.append(block)
            checkpointable = _checkpointable_in(module)
            self._checkpointable += checkpointable
            # Overriding `forward` puts megasel inside the block's hooks, DDP's and FSDP2's too.
            parts = None if self._is_exact else TokenwiseParts(module)
            forward = partial(self._call_block, block, module, checkpointable, parts)
            self._changes.append(BlockOverride(module, forward))
            self._changes.append(Override(module, REPLICATE_METHOD, _refuse_data_parallel))

    def _hook_enclosing_modules(self, block_names: dict[nn.Module, str]) -> None:
        """Hook every module that contains blocks, since the user may call any of them."""
        for module in self._model.modules():
            if _encloses_blocks(module, block_names):
                self._checkpointable.append(module)
                self._changes.append(EntryHook(module, self._enter_model))

    def _override_output_layer(self, layer: nn.Linear) -> None:
        """Send the output layer's calls through `_call_output_layer`."""
        block = Block("the output layer", ranker=None)
        owners = [module for module in self._model.modules() if layer in module.modules()]
        forward = partial(self._call_output_layer, block, layer, owners)
        self._changes.append(EagerOverride(layer, "forward", forward))

    def _enter_model(self) -> None:
        """Prepare for a forward pass of a module that contains blocks."""
        self._takeover.apply(self._checkpointable)
        self._is_after_blocks = False
        if torch.is_grad_enabled() and not self._budget.is_in_block:
            self._budget.enter_model()

    def _call_block(
        self,
        block: Block,
        module: nn.Module,
        checkpointable: list[nn.Module],
        tokenwise_parts: TokenwiseParts | None,
        original: Callable,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run the block's `original` forward method under the budget."""
        self._is_after_blocks |= block.is_repeated
        if self._budget.is_in_block:
            # Another block is calling this one, and records its ops too.
            return original(*args, **kwargs)
        if not torch.is_grad_enabled():
            self._budget.pause()
            return original(*args, **kwargs)
        if not block.is_repeated and (has_saved_tensors_hooks() or is_in_backward()):
            # The user checkpoints a module outside of the blocks, which is no reason to refuse.
            return original(*args, **kwargs)
        _refuse_transforms_and_checkpointing(block)
        self._takeover.apply(checkpointable)
        tensors = list(tensors_in([args, kwargs]))
        if any(isinstance(tensor, LazyTensor) for tensor in tensors):
            self._feeds_blocks |= block.is_repeated
            args, kwargs = with_real_tensors((args, kwargs))
            tensors = list(tensors_in([args, kwargs]))
        is_first_call = block.ranking_key is None
        if is_first_call and block.is_repeated and isinstance(self._budget, MemoryBudget):
            _refuse_several_gpus(block, module)
        # The largest argument counts, since it may be a mask that grows with the length squared.
        size = max(map(bytes_of, tensors), default=0)
        call = Call(block, _device_of(module, tensors), size, _first_shape(tensors))
        # Slices in a compiled block would have to be compiled too.
        call.tokenwise_parts = None if isinstance(original, CompiledForward) else tokenwise_parts
        return self._budget.run(call, module, partial(original, *args, **kwargs), tensors)

    def _call_output_layer(
        self,
        block: Block,
        module: nn.Linear,
        owners: list[nn.Module],
        original: Callable,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Return lazy logits. A memory budget learns their size while it can still make room."""
        forward = partial(original, *args, **kwargs)
        tensors = list(tensors_in([args, kwargs]))
        if self._budget.is_in_block or not torch.is_grad_enabled():
            return forward()
        if is_in_backward() or not tensors or not self._is_after_blocks or self._feeds_blocks:
            return forward()
        self._head = HeadCall(
            may_be_sliced=not self._is_exact,
            has_sharded_weight=any(isinstance(owner, FSDPModule) for owner in owners),
        )
        if self._has_lazy_logits:
            forward = partial(run_output_layer, forward, module.out_features, self._head)
        if isinstance(self._budget, ActivationBudget):
            self._head.is_sliced = self._head.may_be_sliced
            return forward()
        logit_bytes = bytes_of(tensors[0]) * module.out_features // module.in_features
        device = _device_of(module, tensors)
        call = Call(block, device, logit_bytes, _first_shape(tensors), self._head)
        return self._budget.run(call, module, forward, arguments=())


def _kind_of(block: nn.Module) -> tuple:
    """Return a key that is equal for blocks of one kind, which share their op rankings."""
    classes = tuple(type(module).__name__ for module in block.modules())
    weights = tuple((weight.shape, weight.requires_grad) for weight in block.parameters())
    return classes, weights


def _checkpointable_in(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if hasattr(module, "gradient_checkpointing")]


def _encloses_blocks(module: nn.Module, blocks: dict[nn.Module, str]) -> bool:
    """Return whether the module can be called, and has blocks among its descendants."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or module in blocks:
        return False
    return any(descendant in blocks for descendant in module.modules())


def _device_of(module: nn.Module, arguments: list[Tensor]) -> torch.device:
    """Return the GPU on which the module computes, or else the CPU."""
    # A weight comes first, since under a device map the arguments may be on another GPU.
    for tensor in chain(islice(module.parameters(), 1), arguments):
        if tensor.device.type == "cuda":
            return tensor.device
    return torch.device("cpu")


def _first_shape(arguments: list[Tensor]) -> Sequence[int]:
    return arguments[0].shape if arguments and not arguments[0].is_nested else ()


# Checks and refusals.


def _parse_activation_budget(activation_budget: float | None) -> float:
    """Return the share of their plain bytes that the blocks may keep."""
    share = DEFAULT_ACTIVATION_BUDGET if activation_budget is None else activation_budget
    is_number = isinstance(share, int | float) and not isinstance(share, bool)
    if not (is_number and 0 < share <= 1):
        raise ValueError(f"activation_budget={share!r} must be above 0 and at most 1")
    return share


def _parse_memory_budget(
    activation_budget: float | None, memory_budget: int | str | None
) -> Size | None:
    """Return the memory budget in bytes, or "auto", or None if there is none."""
    if memory_budget is None:
        return None
    if activation_budget is not None:
        raise ValueError("activation_budget and memory_budget exclude each other; give one")
    try:
        text = f"{memory_budget:f}" if isinstance(memory_budget, float) else str(memory_budget)
        return "auto" if text == "auto" else parse_size(text)
    except ValueError as error:
        raise ValueError(f'memory_budget={memory_budget!r} {error}, or "auto"') from None


def _usable_blocks(model: nn.Module, blocks: BlockChoice) -> dict[nn.Module, str]:
    """Return each block with its name, and refuse a model that megasel cannot work with."""
    if any(map(is_lazy, chain(model.parameters(), model.buffers()))):
        raise ValueError("the model has lazy modules; run it once before selective_recompute")
    block_names = {uncompiled(each): name for each, name in choose_blocks(model, blocks).items()}
    for block, name in block_names.items():
        for weight in block.parameters():
            if weight.device.type not in ("cpu", "cuda", "meta"):
                raise ValueError(f"block {name} is on {weight.device}; use the CPU or CUDA")
    for module in model.modules():
        if isinstance(vars(module).get(REPLICATE_METHOD), Override):
            raise ValueError("this model is under selective_recompute already; remove() that first")
    return block_names


def _refuse_transforms_and_checkpointing(block: Block) -> None:
    """Refuse to run inside anything else that changes how autograd saves tensors."""
    if is_in_functorch():
        raise RuntimeError(
            f"block {block.name} runs under a transform of torch.func, such as grad, jvp or vmap, "
            "which selective_recompute does not go with; call remove() first"
        )
    if has_saved_tensors_hooks() or is_in_backward():
        raise RuntimeError(
            f"block {block.name} runs under torch.utils.checkpoint or offloading, which megasel "
            "replaces; turn that off"
        )


def _refuse_several_gpus(block: Block, module: nn.Module) -> None:
    """Refuse a block that spans GPUs, since a memory budget charges each block to one device."""
    gpus = {str(weight.device) for weight in module.parameters() if weight.is_cuda}
    if len(gpus) > 1:
        raise ValueError(
            f"block {block.name} has weights on {' and '.join(sorted(gpus))}, but under a memory "
            "budget each block must be on one GPU; change the device map, or give blocks= smaller "
            "modules"
        )


def _refuse_data_parallel(_original: Callable) -> NoReturn:
    """Refuse nn.DataParallel, whose replicas would all call the blocks on the first GPU."""
    raise RuntimeError(
        "selective_recompute does not go with nn.DataParallel, which transformers' Trainer "
        "chooses by itself when one process sees several GPUs; start a process for each GPU "
        "with `torchrun --nproc-per-node gpu`, or choose one with CUDA_VISIBLE_DEVICES=0"
    )
