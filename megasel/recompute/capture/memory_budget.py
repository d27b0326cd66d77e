"""Keeping the process's tensors under a size, on each device that the models use.

This module knows the models, their optimizers and their devices. `device_budget` does the planning
for each device.
"""

import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from megasel.device.memory import usable_bytes, use_expandable_segments
from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.calls import Budget, Call
from megasel.recompute.capture.device_budget import DeviceBudget, DevicePass, OptimizerBytes
from megasel.recompute.capture.meter import CpuMeter, CudaMeter, bytes_of, instances_of
from megasel.recompute.capture.recording import Recording
from megasel.torch_private import is_in_backward

Size = int | Literal["auto"]

# How many tensors of a weight's size each of torch's optimizers keeps for it. The state of other
# libraries' optimizers is only measured.
STATE_TENSORS = {
    "Adadelta": 2,
    "Adam": 2,
    "Adamax": 2,
    "AdamW": 2,
    "ASGD": 1,
    "NAdam": 2,
    "RAdam": 2,
    "RMSprop": 1,
    "Rprop": 2,
}
# These optimizers make temporary tensors of a weight's size in each step, unless they are fused.
OPTIMIZERS_WITH_SCRATCH = STATE_TENSORS.keys() - {"ASGD"}


class MemoryBudget(Budget):
    """Holds every device to the same size.

    Recordings stay open until backward, so that earlier calls can still make room when a later one
    is larger than predicted.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        # Each of the models' GPUs, or else the CPU.
        self.devices: dict[torch.device, DeviceBudget] = {}
        # The models, each with its choice of `exact`.
        self._models = weakref.WeakKeyDictionary[nn.Module, bool]()
        self._cpu_meter: CpuMeter | None = None
        # The models' optimizers, each with the hook that runs after its step.
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, RemovableHandle]()
        # How many weights trained when the optimizers were last searched for.
        self._trained_weights_at_search: int | None = None
        # Whether the latest fully recorded pass dropped nothing.
        self._has_kept_all = False

        # The rest describes the current pass.
        self._device_passes: list[DevicePass] = []
        self._trained_weights = 0
        self._slices_tokens = False
        self._is_fully_recorded = True

    @classmethod
    def for_model(cls, model: nn.Module, size: Size, exact: bool) -> "MemoryBudget":
        """Return a budget that covers the model.

        Models with the same size share one budget, since it is about the whole process.
        """
        in_use = [budget for budget in instances_of(cls) if budget.size == size and budget._models]
        budget = in_use[0] if in_use else cls(size)
        budget._models[model] = exact
        budget._forget_measurements()
        return budget

    def remove_model(self, model: nn.Module) -> None:
        self._models.pop(model, None)
        self._forget_measurements()

    def enter_model(self) -> None:
        """Start to count the CPU's tensors, if the models use no GPU."""
        if self._cpu_meter is None and not any(weight.is_cuda for weight in self._weights()):
            self._cpu_meter = CpuMeter()
        if self._cpu_meter:
            self._cpu_meter.start(self._weights)

    def pause(self) -> None:
        """Stop counting the CPU's tensors, which slows every op, unless a pass is under way."""
        if self._cpu_meter and self.is_between_passes:
            self._cpu_meter.stop()

    def start_pass(self, first: Call) -> None:
        # Calls that still await a backward pass are out of the next plan's reach.
        for call in self.calls:
            if not call.has_started_backward:
                call.keep_minimum()
        weights = self._weights()
        missing_gradient_bytes = Counter[torch.device]()
        self._trained_weights = 0
        for weight in weights:
            if weight.requires_grad:
                self._trained_weights += 1
                if weight.grad is None:
                    missing_gradient_bytes[weight.device] += bytes_of(weight)
        # A GPU counts even if it has no block, but only the output layer, say.
        devices = {first.device, *(weight.device for weight in weights)}
        gpus = sorted((each for each in devices if each.type == "cuda"), key=lambda gpu: gpu.index)
        self.devices = {
            device: self.devices.get(device) or self._new_device_budget(device)
            for device in gpus or [first.device]
        }
        if not gpus:
            self.enter_model()
        self._device_passes = [
            DevicePass(budget, missing_gradient_bytes[device])
            for device, budget in self.devices.items()
        ]
        self._is_fully_recorded = True

    def before_call(self, call: Call) -> bool:
        if len(self.calls) > 1:
            self.calls[-2].find_droppable_bytes()
        for device_pass in self._device_passes:
            device_pass.start_call(call)
        if len(self.calls) == 1:
            self._slices_tokens = not all(self._models.values()) and any(
                device_pass.needs_sliced_tokens() for device_pass in self._device_passes
            )
        call.slices_tokens = self._slices_tokens
        self.keeps_minimum = False
        skips_recording = self._has_kept_all
        for device_pass in self._device_passes:
            device_pass.before_call(call)
            self.keeps_minimum |= device_pass.keeps_minimum
            skips_recording = skips_recording and device_pass.has_ample_memory()
        if skips_recording:
            self._is_fully_recorded = False
            return False
        # A block on the CPU, in a model that is otherwise on GPUs, has no budget and keeps all.
        return call.device in self.devices

    def after_call(self, call: Call, recording: Recording, output: Any) -> None:
        call.curve = call.current_curve(stays_open=True)
        call.kept_bytes = call.curve.kept_bytes[0]
        hidden = next(tensors_in(output), None)
        if call.block.is_repeated and hidden is not None:
            recording.describe_output(hidden, len(self.calls), call.block.audit.is_due)
            if len(self.calls) > 1:
                call.follow(self.calls[-2], recording)
        for device_pass in self._device_passes:
            device_pass.after_call(call)

    def enter_backward(self, call: Call) -> None:
        for device_pass in self._device_passes:
            device_pass.enter_backward(call)

    def end_backward(self) -> None:
        if self._trained_weights != self._trained_weights_at_search:
            self._trained_weights_at_search = self._trained_weights
            self._hook_optimizers()
        if self._is_fully_recorded:
            self._has_kept_all = not any(call.level for call in self.calls)
        for device_pass in self._device_passes:
            optimizer_bytes = _predict_optimizer_bytes(self._optimizers, device_pass.budget.device)
            device_pass.end_backward(optimizer_bytes, self._is_fully_recorded)

    def _hook_optimizers(self) -> None:
        """Have `_after_optimizer_step` called after each step of any of the models' optimizers."""
        for optimizer in _find_optimizers(self._weights()):
            if optimizer not in self._optimizers:
                hook = _weak_hook(self._after_optimizer_step)
                self._optimizers[optimizer] = optimizer.register_step_post_hook(hook)

    def _after_optimizer_step(self) -> None:
        """Refuse the budget if the optimizer's step has exceeded it."""
        if is_in_backward() or not self.is_between_passes:
            return  # The step is a part of the pass, and is measured with it.
        try:
            for budget in self.devices.values():
                budget.check_optimizer_step()
        finally:
            self.pause()

    def _weights(self) -> list[Tensor]:
        return [weight for model in self._models for weight in model.parameters()]

    def _new_device_budget(self, device: torch.device) -> DeviceBudget:
        """Return the budget of a device that the models have not used before."""
        meter: CpuMeter | CudaMeter
        if device.type == "cuda":
            use_expandable_segments()
            meter = CudaMeter(device)
        else:
            self._cpu_meter = self._cpu_meter or CpuMeter()
            meter = self._cpu_meter
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        limit = usable_bytes(device, local_ranks) if self.size == "auto" else self.size
        return DeviceBudget(device, meter, limit)

    def _forget_measurements(self) -> None:
        """Start afresh, since what was measured with another set of models no longer holds."""
        if self._cpu_meter:
            self._cpu_meter.stop()
        self._cpu_meter = None
        for hook in self._optimizers.values():
            hook.remove()
        self._optimizers.clear()
        self._trained_weights_at_search = None
        self.devices = {}
        self._device_passes = []
        self.forget_pass()


def _weak_hook(method: Callable[[], None]) -> Callable[..., None]:
    """Return a hook that calls the method, without keeping the method's object alive."""
    reference = weakref.WeakMethod(method)

    def hook(*_: Any) -> None:
        alive = reference()
        if alive is not None:
            alive()

    return hook


def _find_optimizers(weights: Collection[Tensor]) -> list[Optimizer]:
    """Return the optimizers of these weights.

    Nothing leads from a weight to its optimizer, so this searches all objects of the process.
    """
    weight_ids = set(map(id, weights))
    optimizers = []
    for optimizer in instances_of(Optimizer):
        # A wrapper, such as accelerate's, has no groups of its own.
        groups = vars(optimizer).get("param_groups", ())
        if any(id(weight) in weight_ids for group in groups for weight in group["params"]):
            optimizers.append(optimizer)
    return optimizers


def _predict_optimizer_bytes(
    optimizers: Iterable[Optimizer], device: torch.device
) -> OptimizerBytes:
    """Return lower bounds on what the next step will allocate for weights without state.

    Call this after backward. Once all state exists, steps are measured and the bounds are zero.
    """
    new_state = 0
    scratch = 0
    for optimizer in optimizers:
        name = _torch_optimizer_name(optimizer)
        if name is None:
            continue
        for group in optimizer.param_groups:
            sizes = []
            for weight in group["params"]:
                needs_state = weight.grad is not None and not optimizer.state.get(weight)
                if needs_state and weight.device == device:
                    sizes.append(bytes_of(weight))
            state_tensors = STATE_TENSORS.get(name, 0)
            state_tensors += bool(group.get("amsgrad")) + bool(group.get("momentum"))
            new_state += state_tensors * sum(sizes)
            if sizes and name in OPTIMIZERS_WITH_SCRATCH and not group.get("fused"):
                is_foreach = group.get("foreach")
                if is_foreach is None:
                    is_foreach = device.type == "cuda"
                # `foreach` updates all weights at once. The loop has two temporaries at a time.
                scratch = max(scratch, sum(sizes) if is_foreach else 2 * max(sizes))
    return OptimizerBytes(new_state, scratch)


def _torch_optimizer_name(optimizer: Optimizer) -> str | None:
    """Return the name of the class in `torch.optim` that makes this optimizer's steps, if any."""
    # A subclass with a step of its own may keep less.
    if not inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim."):
        return None
    bases = type(optimizer).mro()
    return next(base.__name__ for base in bases if base.__module__.startswith("torch."))
