"""Finding the data of a run that began before checkpoint format 3, wherever it lies today.

Such a run goes on reading its training data by the rules in files/earlier_rules.py, so that its
samples stay the same. Its checkpoints know that data only by its paths and fingerprints.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from megasel.config.data import DataConfig, parse_blend
from megasel.data.cache import Cache
from megasel.data.indexed import IndexedDataset
from megasel.data.messages import log_nothing
from megasel.data.sampling.positions import Mix
from megasel.data.sources import blend_words, find_blends, open_dataset, pipes_in, sources_in
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError


@dataclass(frozen=True)
class EarlierRun:
    """What is needed to find and open the training data of such a run."""

    # This is the checkpoint's `earlier_paths`. It holds the values of the run's data flag, which
    # are paths and weights, or the path of a file that lists those.
    saved_data_args: Sequence[str]
    # The other fields belong to the job that resumes the run.
    data: DataConfig
    tokenizer: Tokenizer
    cache: Cache

    def current_paths(self, saved: Mix | None) -> list[str]:
        """Return those of this job's training paths that hold the earlier run's data."""
        words_by_flag = blend_words(self.data)
        words = words_by_flag.get("--data-path") or words_by_flag.get("--train-data-path")
        if not words or not self.saved_data_args:
            return []
        paths, _ = parse_blend(words)
        saved_paths = {os.path.realpath(word) for word in self.saved_data_args}
        unmoved = [path for path in paths if os.path.realpath(path) in saved_paths]
        if saved is None:
            # The checkpoint stores no dataset positions, so there are no fingerprints to go by.
            # If the job takes its paths from the same file as the run did, they all count as the
            # run's.
            args_file = self.data.data_args_path or self.data.per_split_data_args_path
            if args_file and os.path.realpath(args_file) in saved_paths:
                return list(paths)
            return unmoved

        added_later = {
            position.name
            for position in saved.all_positions
            if not position.was_read_by_earlier_rules
        }
        unknown = [path for path in paths if path not in unmoved and path not in added_later]
        if not unknown:
            return unmoved
        return unmoved + self._moved_paths(paths, unmoved, unknown, saved)

    def open_unnamed_datasets(self, saved: Mix, named: Collection[str]) -> list[IndexedDataset]:
        """Open the saved datasets that this job does not name, as far as they are still there.

        `named` has the fingerprints of those that it does name.
        """
        datasets = []
        for position in saved.positions:
            if position.fingerprint not in named:
                datasets += self._open(
                    self.saved_data_args if position.is_joined else [position.name]
                )
        return datasets

    def _moved_paths(
        self, paths: Sequence[str], unmoved: Sequence[str], unknown: Sequence[str], saved: Mix
    ) -> list[str]:
        """Return those of the `unknown` paths whose fingerprints show the earlier run's data."""
        earlier = [old for old in saved.all_positions if old.was_read_by_earlier_rules]
        joined = {position.fingerprint for position in earlier if position.is_joined}
        if joined and joined & self._fingerprints(paths):
            return list(unknown)

        sought = {position.fingerprint for position in earlier}
        moved = []
        for path in (*unmoved, *unknown):
            # Trying a path tokenizes its raw text. So stop once only datasets that were joined from
            # several paths are still sought, since no single path can give those.
            if sought <= joined:
                break
            found = sought & self._fingerprints([path])
            sought -= found
            if found and path in unknown:
                moved.append(path)
        return moved

    def _fingerprints(self, paths: Sequence[str]) -> set[str]:
        return {dataset.fingerprint() for dataset in self._open(paths)}

    def _open(self, paths: Sequence[str]) -> list[IndexedDataset]:
        """Open `paths` as --data-path under the earlier rules. Return nothing if that fails."""
        data = DataConfig(
            data_path=tuple(paths),
            json_key=self.data.json_key,
            skip_bad_lines=self.data.skip_bad_lines,
            text_documents=self.data.text_documents,
        )
        try:
            sources = sources_in(find_blends(data, log_nothing, earlier_paths=paths))
            if pipes_in(sources):
                return []
            return [open_dataset(source, self.tokenizer, self.cache) for source in sources]
        except UserError:
            return []
