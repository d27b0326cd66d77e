"""The rotary tables against transformers', for each way of scaling them."""

import pytest
import torch
import transformers

from megasel.config.reading import parse_config
from megasel.device.kernels import Kernels
from megasel.model.context import ModelContext
from megasel.model.rotary import Rotary
from megasel.parallel.group import Group

YARN = "--position-embedding-type yarn --rotary-scaling-factor 4"
SCALINGS = {
    "--rotary-seq-len-interpolation-factor 3": {"rope_type": "linear", "factor": 3.0},
    "--use-rope-scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    YARN: {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096},
    f"{YARN} --yarn-original-max-position-embeddings 512 --yarn-beta-fast 8 --yarn-beta-slow 2 "
    "--mscale 0.7 --mscale-all-dim 2 --no-yarn-correction-range-round-to-int": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 512,
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "mscale": 0.7,
        "mscale_all_dim": 2.0,
        "truncate": False,
    },
}


def sines(flags):
    config = parse_config(f"--position-embedding-type rope --seq-length 300 {flags}".split())
    rotary = Rotary(ModelContext.of(config, 10, Group(), Group(), Kernels()))
    rotary.allocate(torch.device("cpu"))
    return rotary.sin[:, 0]


@pytest.mark.parametrize("flags", SCALINGS)
def test_the_table_is_transformers(flags):
    rope = SCALINGS[flags] | {"rope_theta": 10000.0}
    config = transformers.LlamaConfig(
        head_dim=32, max_position_embeddings=16384, rope_parameters=rope
    )
    embedding = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    theirs = embedding(torch.zeros(1), torch.arange(300)[None])[1][0, :, :16]
    torch.testing.assert_close(sines(flags), theirs, atol=5e-5, rtol=0)
    assert not torch.allclose(sines(""), theirs, atol=1e-2)
