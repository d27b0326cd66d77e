"""The experts' weights, and the ops that apply them to the rows of the quota and of the overflow.

The activations of the quota are a tuple with a tensor for each round. No op saves the rows that it
has received, which are the layer's largest tensors: backward has them sent again. As the other
linear layers do, the experts add to their weights' gradients themselves. They never defer that,
since those rows would then have to stay.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megasel.model.context import ModelContext
from megasel.model.experts.exchange import Exchange, ReturnedSum, Shipment
from megasel.model.mlp import Nonlinearity, activate, activation_gradient, nonlinearity_of
from megasel.parallel.layout import Init, Role, ShardedModule, WeightSpec

ByRound = tuple[Tensor, ...]


class Experts(ShardedModule):
    """This rank's experts. Each weight has a row for each inner channel of each expert."""

    def __init__(self, context: ModelContext) -> None:
        super().__init__()
        model = context.model
        self.exchange = Exchange(context)
        self.hidden_shape = context.hidden_shape
        self._matmuls = context.kernels.grouped
        self._function = nonlinearity_of(context)
        self._is_gated = model.gated
        self._activation = context.kernels.fuse(_weighted_activation)
        self._activation_gradients = context.kernels.fuse(_weighted_activation_gradients)

        def new_weight(name: str, init: Init, sections: int, *columns: int) -> torch.nn.Parameter:
            parallel = context.expert_parallel
            layout = parallel.layout(model.num_experts, sections, model.expert_size, *columns)
            spec = WeightSpec(init, decays=bool(columns), role=Role.EXPERT)
            return self.add_parameter(name, layout, spec)

        sections = 2 if model.gated else 1
        self.fc1 = new_weight("fc1", Init.NORMAL, sections, model.hidden_size)
        self.fc1_bias = new_weight("fc1_bias", Init.ZEROS, sections) if context.has_bias else None
        # Unlike a linear layer's, this weight is transposed, so that a slice of it is rows too.
        self.fc2 = new_weight("fc2", Init.RESIDUAL_NORMAL, 1, model.hidden_size)

    # The ops. `counts` and `indices` come from `Exchange.prepare`, and `weights` has the router's
    # weight for each slot.

    def send_weights(self, weights: Tensor, counts: Tensor, indices: Tensor) -> ByRound:
        """Return the router's weight for each row that this rank receives."""
        return _SendWeights.apply(self.exchange, counts, indices, weights)

    def first_projection(self, x: Tensor, counts: Tensor, indices: Tensor) -> ByRound:
        """Send the tokens to their experts, and multiply them by `fc1`."""
        return _FirstProjection.apply(self, counts, indices, x)

    def activation(self, *inputs: Tensor) -> ByRound:
        """Take the results of `first_projection` followed by those of `send_weights`.

        Weighing the rows here, and not after `fc2`, spares backward the experts' outputs.
        """
        rounds = len(inputs) // 2
        pairs = zip(inputs[:rounds], inputs[rounds:], strict=True)
        return tuple(_Activation.apply(self, *pair) for pair in pairs)

    def second_projection(self, counts: Tensor, indices: Tensor, *inputs: Tensor) -> Tensor:
        """Multiply by `fc2`, and return the sum for each token.

        `inputs` are the results of `activation`, followed by any tensors to add to that sum.
        """
        return _SecondProjection.apply(self, counts, indices, *inputs)

    def overflow(self, x: Tensor, weights: Tensor, counts: Tensor, choices: Tensor) -> Tensor:
        """Return the sum for each token of its experts' results in the rounds after the quota."""
        return _Overflow.apply(self, counts, choices, x, weights)

    # The steps that those ops take on the rows of one round, outside of autograd.

    def expand(self, rows: Tensor, shipment: Shipment) -> Tensor:
        """Return the first projection."""
        inner = self._matmuls.multiply(rows, self._by_expert(self.fc1).mT, shipment.groups)
        if self.fc1_bias is not None:
            biases = self._by_expert(self.fc1_bias)
            for expert, own in shipment.groups.with_rows():
                inner[own].add_(biases[expert])
        return inner

    def expand_backward(self, grad: Tensor, rows: Tensor, shipment: Shipment) -> Tensor:
        """Add to the gradients of `fc1` and its bias, and return the gradient of `rows`."""
        groups = shipment.groups
        self._matmuls.add_products(self._gradient_of(self.fc1), grad, rows, groups)
        del rows
        if self.fc1_bias is not None:
            totals = self._gradient_of(self.fc1_bias)[..., None]
            self._matmuls.add_products(totals, grad, grad.new_ones(len(grad), 1), groups)
        return self._matmuls.multiply(grad, self._by_expert(self.fc1), groups)

    def activate(self, inner: Tensor, weights: Tensor) -> Tensor:
        return self._activation(inner, weights, self._function, self._is_gated)

    def activate_backward(
        self, grad: Tensor, inner: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `inner` and of `weights`."""
        return self._activation_gradients(grad, inner, weights, self._function, self._is_gated)

    def contract(self, activated: Tensor, shipment: Shipment) -> Tensor:
        """Return the second projection."""
        return self._matmuls.multiply(activated, self._by_expert(self.fc2), shipment.groups)

    def contract_backward(self, grad: Tensor, activated: Tensor, shipment: Shipment) -> Tensor:
        """Add to the gradient of `fc2`, and return the gradient of `activated`."""
        self._matmuls.add_products(self._gradient_of(self.fc2), activated, grad, shipment.groups)
        return self._matmuls.multiply(grad, self._by_expert(self.fc2).mT, shipment.groups)

    def _by_expert(self, weight: Tensor) -> Tensor:
        return weight.detach().unflatten(0, (self.exchange.own_experts, -1))

    def _gradient_of(self, weight: Tensor) -> Tensor:
        """Return the weight's gradient by expert. An expert without rows keeps its zeros."""
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        return self._by_expert(weight.grad)


def _weighted_activation(
    inner: Tensor, weights: Tensor, function: Nonlinearity, is_gated: bool
) -> Tensor:
    return activate(inner, None, function, is_gated).mul_(weights)


def _weighted_activation_gradients(
    grad: Tensor, inner: Tensor, weights: Tensor, function: Nonlinearity, is_gated: bool
) -> tuple[Tensor, Tensor]:
    unweighted = activation_gradient(grad, inner, None, function, is_gated)
    if is_gated:
        # The activation is linear in its second half, whose gradient therefore has all but that.
        terms = unweighted.chunk(2, -1)[1] * inner.chunk(2, -1)[1]
    else:
        terms = activate(inner, None, function, is_gated).mul_(grad)
    return unweighted.mul_(weights), terms.sum(-1, keepdim=True)


class _SendWeights(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, counts: Tensor, indices: Tensor, weights: Tensor
    ) -> ByRound:
        ctx.save_for_backward(counts, indices)
        ctx.exchange = exchange
        shipments = exchange.quota(counts, indices)
        by_round = tuple(exchange.arrivals(weights, shipments))
        for rows, shipment in zip(by_round, shipments, strict=True):
            shipment.groups.zero_unused(rows)
        return by_round

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        exchange = ctx.exchange
        total = ReturnedSum(exchange, grads[0], (exchange.slots, 1), overlaps=True)
        for grad, shipment in zip(grads, exchange.quota(*ctx.saved_tensors), strict=True):
            total.add(grad, shipment)
        return None, None, None, total.result()


class _FirstProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: Experts, counts: Tensor, indices: Tensor, x: Tensor) -> ByRound:
        ctx.save_for_backward(counts, indices, x)
        ctx.experts = experts
        shipments = experts.exchange.quota(counts, indices)
        arrivals = experts.exchange.arrivals(x, shipments)
        return tuple(experts.expand(next(arrivals), shipment) for shipment in shipments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        counts, indices, x = ctx.saved_tensors
        experts = ctx.experts
        shipments = experts.exchange.quota(counts, indices)
        arrivals = experts.exchange.arrivals(x, shipments)
        total = ReturnedSum(experts.exchange, x, x.shape, overlaps=True)
        for grad, shipment in zip(grads, shipments, strict=True):
            total.add(experts.expand_backward(grad, next(arrivals), shipment), shipment)
        return None, None, None, total.result()


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: Experts, inner: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(inner, weights)
        ctx.experts = experts
        return experts.activate(inner, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.experts.activate_backward(grad, *ctx.saved_tensors)


class _SecondProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, experts: Experts, counts: Tensor, indices: Tensor, *inputs: Tensor
    ) -> Tensor:
        shipments = experts.exchange.quota(counts, indices)
        by_round = inputs[: len(shipments)]
        addends = inputs[len(shipments) :]
        ctx.save_for_backward(counts, indices, *by_round)
        ctx.experts = experts
        ctx.addend_count = len(addends)
        total = ReturnedSum(experts.exchange, by_round[0], experts.hidden_shape, overlaps=True)
        for activated, shipment in zip(by_round, shipments, strict=True):
            total.add(experts.contract(activated, shipment), shipment)
        return total.result(addends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counts, indices, *by_round = ctx.saved_tensors
        experts = ctx.experts
        shipments = experts.exchange.quota(counts, indices)
        arrivals = experts.exchange.arrivals(grad, shipments)
        grads = [
            experts.contract_backward(next(arrivals), activated, shipment)
            for activated, shipment in zip(by_round, shipments, strict=True)
        ]
        return None, None, None, *grads, *[grad] * ctx.addend_count


class _Overflow(torch.autograd.Function):
    """Saves only its inputs. Backward runs each round's first projection and activation again.

    Each round ends before the next one starts, so that any number of them has the peak of one.
    """

    @staticmethod
    def forward(
        ctx: Any, experts: Experts, counts: Tensor, choices: Tensor, x: Tensor, weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(counts, choices, x, weights)
        ctx.experts = experts
        exchange = experts.exchange
        total = ReturnedSum(exchange, x, x.shape, overlaps=False)
        for shipment in exchange.overflow(counts, choices):
            rows, row_weights = _send_all(exchange, [x, weights], shipment)
            rows = experts.activate(experts.expand(rows, shipment), row_weights)
            total.add(experts.contract(rows, shipment), shipment)
            del rows, row_weights
        return total.result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counts, choices, x, weights = ctx.saved_tensors
        experts = ctx.experts
        exchange = experts.exchange
        grad_x = ReturnedSum(exchange, x, x.shape, overlaps=False)
        grad_weights = ReturnedSum(exchange, weights, weights.shape, overlaps=False)
        for shipment in exchange.overflow(counts, choices):
            rows, row_weights, grad_rows = _send_all(exchange, [x, weights, grad], shipment)
            inner = experts.expand(rows, shipment)
            activated = experts.activate(inner, row_weights)
            grad_rows = experts.contract_backward(grad_rows, activated, shipment)
            grad_rows, grad_row_weights = experts.activate_backward(grad_rows, inner, row_weights)
            del inner, activated, row_weights
            grad_weights.add(grad_row_weights, shipment)
            grad_x.add(experts.expand_backward(grad_rows, rows, shipment), shipment)
            del rows, grad_rows, grad_row_weights
        return None, None, None, grad_x.result(), grad_weights.result()


def _send_all(exchange: Exchange, sources: Sequence[Tensor], shipment: Shipment) -> list[Tensor]:
    """Return the arrivals from each of `sources` in one round."""
    return [exchange.send(source, shipment)() for source in sources]
