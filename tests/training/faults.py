"""Changes to a job. They are apart from the tests, so that no rank imports transformers."""

from unittest.mock import patch

from megasel.data.sampling.samples import MockSamples
from megasel.errors import UserError
from megasel.training.evaluation import Evaluator


def no_baseline():
    return patch.object(Evaluator, "baseline", lambda _: [])


def no_optimizer():
    return patch("megasel.training.trainer.Optimizer", side_effect=AssertionError)


def damaged_test_data():
    def read(samples, index, original=MockSamples._read):
        if samples.split_index == 2:
            raise UserError("a test sample is damaged")
        return original(samples, index)

    return patch.object(MockSamples, "_read", read)
