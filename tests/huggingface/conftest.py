import shutil

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(name)` is the folder of a tiny random model, which the test must not change."""
    from tests.huggingface.models import save_random_model

    root = tmp_path_factory.mktemp("models")

    def folder_of(name):
        folder = root / name
        # The Llamas are cut into several files.
        options = {"max_shard_size": "40KB"} if name.startswith("llama") else {}
        return folder if folder.exists() else save_random_model(name, folder, **options)

    return folder_of


@pytest.fixture
def copied(saved, tmp_path):
    """`copied(name)` is such a folder to change."""
    return lambda name, to="model": shutil.copytree(saved(name), tmp_path / to)
