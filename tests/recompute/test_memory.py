"""What the plan drops is really freed, by the allocator's own account."""

import ctypes
import gc
import time
from contextlib import closing

import pytest

from megasel.device.memory import MemoryMeter
from megasel.planning.job import make_planner, trace_model
from tests.ranks import pretrain
from tests.recompute.test_exactness import FULL, MODES, UNFUSED_MODES, random_cases
from tests.steps import (
    INTERLEAVED,
    LLAMA,
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    UNFUSED,
    reader_for,
    with_trainers,
)

ONE_MICROBATCH = TINY + "--global-batch-size 2 --hidden-size 64 "


def measure_kept(trainer, _case):
    """(activation_bytes, the allocator's growth across the layers, peak growth, the prediction)"""
    (chunk,) = trainer.chunks.values()
    layers, levels = list(chunk.layers.values()), []
    with closing(MemoryMeter(trainer.mesh.device)) as meter, reader_for(trainer) as reader:
        with meter.record() as memory:
            trainer.step(reader.read(0))
        # The output that the last layer adds has the size of the input that the first keeps.
        layers[0].register_forward_pre_hook(lambda *_: levels.append(meter.live_bytes()))
        layers[-1].register_forward_hook(lambda *_: levels.append(meter.live_bytes()))
        trainer.step(reader.read(0))
    planner = make_planner(trainer.config, trace_model(trainer.config, 101, "cpu"), "cpu")
    prediction = planner.predict(trainer.recompute.plan)
    static = 3 * sum(weight.local.nbytes for weight in trainer.weights)
    counted = trainer.recompute.activation_bytes
    return counted, levels[1] - levels[0], static + memory.peak_bytes, prediction


@pytest.mark.parametrize(
    ("setting", "modes"), [("", ["", *MODES]), (UNFUSED + LLAMA, ["", *UNFUSED_MODES])]
)
def test_the_count_the_allocator_and_the_simulator_agree(setting, modes):
    flags = ONE_MICROBATCH + setting
    cases = [flags + mode for mode in modes] + random_cases(flags, 1, 4)
    for case, ((counted, allocated, peak, prediction),) in zip(
        cases, with_trainers(1, measure_kept, cases), strict=True
    ):
        assert [counted] == prediction.activation_bytes, case
        assert [peak] == pytest.approx(prediction.peak_bytes, rel=0.02), case
        # Inside a group the last layer's caller also holds that layer's input, for a moment.
        hidden = 2 * 72 * 64 * 4
        is_grouped = "mlp.residual" in prediction.layers[2].replayed
        assert allocated - hidden * is_grouped == pytest.approx(counted, rel=0.02), case


class MallInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def heap_bytes():
    """glibc's count, which also sees Python objects and autograd nodes."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallInfo
    info = mallinfo()
    return info.field4 + info.field7  # hblkhd + uordblks


def live_after_steps(trainer, case):
    leaked, live = [], {}
    with closing(MemoryMeter(trainer.mesh.device)) as meter, reader_for(trainer) as reader:
        gc.disable()
        for step in range(1, 31):
            trainer.step(reader.read(trainer.progress.consumed_samples))
            if step % 3 == 0:
                trainer.evaluate([reader.read(0)])
            if "--seed 1" in case.flags:
                leaked.append(trainer.weights[0].local.clone())
            if step in (3, 30):
                # gloo's threads let go of the last collective's tensors a moment after it ends.
                live[step] = (
                    min(time.sleep(0.01) or meter.live_bytes() for _ in range(5)),
                    heap_bytes(),
                )
        gc.enable()
    return live[30][0] - live[3][0], live[30][1] - live[3][1]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, ""), (2, TP2 + SP), (2, PP2), (2, INTERLEAVED), (2, SHARDED + "--bf16")],
)
def test_nothing_accumulates_without_the_garbage_collector(ranks, layout):
    flags = f"{TINY} --seq-length 16 --global-batch-size 4 {layout} {SELECTIVE}"
    # torch's record of the latest collectives is bounded, but would still be filling up.
    environment = {"TORCH_FR_BUFFER_SIZE": "0"}
    (growths,) = with_trainers(ranks, live_after_steps, [flags], environment=environment)
    for tensors, heap in growths:
        assert tensors == 0
        assert heap < 512 << 10


def test_the_leak_check_sees_a_leak():
    flags = f"{TINY} --seq-length 16 --global-batch-size 2 --seed 1"
    ((growth,),) = with_trainers(1, live_after_steps, [flags])
    assert growth[0] == 27 * 112 * 32 * 4


# An interleaved pipeline is in its steady state only from the third round of microbatches on.
@pytest.mark.parametrize(("layout", "count"), [(PP2, 4), (INTERLEAVED, 6)])
def test_peaks_do_not_grow_with_the_microbatch_count(layout, count):
    flags = f"{TINY} {layout} {FULL} --attention-dropout 0 --seq-length 64 --train-iters 1"
    few, many = (
        pretrain(f"{flags} --global-batch-size {2 * n}", 2).metrics[0] for n in (count, 32)
    )
    assert many["activation_bytes"] == few["activation_bytes"]
    # One hidden-state tensor is 16 KiB; torch's own stage would hold 56 more of them.
    assert many["peak_bytes"] == pytest.approx(few["peak_bytes"], abs=1024)
