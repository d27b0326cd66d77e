"""Tiny mixtures of experts, and ways to steer their rounds and their routers."""

from megasel.device.grouped import GroupedMatmuls
from megasel.device.kernels import Kernels
from megasel.model.experts import rounds
from tests.steps import LLAMA

EXPERTS = " --num-experts 8 --moe-ffn-hidden-size 16 "
BALANCED = " --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.1 "
BALANCED += "--moe-z-loss-coeff 0.01 "
MIXTRAL = LLAMA + EXPERTS + BALANCED
# This has biases, dense layers, a gated shared expert, and a router with a bias.
EVERYTHING = (
    EXPERTS
    + BALANCED
    + "--moe-router-topk 3 --moe-layer-freq [0,1,1,1] --moe-shared-expert-intermediate-size 24 "
    "--moe-shared-expert-gate --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
    "--moe-router-bias-update-rate 0.01 "
)
EP2 = " --expert-model-parallel-size 2 "
EP4 = " --expert-model-parallel-size 4 "
ETP1 = " --expert-tensor-parallel-size 1 "


def small_rounds():
    """Serve as `Case.kernels`, and give even a tiny microbatch a quota of several rounds."""
    rounds.MIN_ROUND_ROWS["cpu"] = 16
    return Kernels()


def gpu_style_kernels():
    """Take the paths of a GPU: grouped matmuls, and sums that each token fetches for itself."""
    small_rounds()
    return Kernels(fuse=lambda function: function, grouped=GroupedMatmuls(has_kernel=True))


def collapse(trainer):
    """Send every token to the first experts, which lie on one rank. The routers need a bias."""
    for buffer in trainer.stored:
        if buffer.name.endswith("router.bias"):
            buffer.local[: trainer.config.model.moe_router_topk] = 100
