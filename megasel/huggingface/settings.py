"""Typed access to a JSON object such as config.json."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megasel.config.textfile import read_settings_text
from megasel.errors import UserError

MAX_COUNT = 2**31 - 2
MAX_SHOWN_CHARS = 60


@dataclass(frozen=True)
class Settings:
    """Each getter gives its default for a key that is absent or null."""

    values: Mapping[str, Any]
    path: Path

    @classmethod
    def read(cls, path: Path) -> "Settings":
        remedy = "mend it, or copy it again"
        try:
            values = json.loads(read_settings_text(path, "the model's file"))
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}); {remedy}") from None
        except RecursionError:
            raise UserError(f"{path} nests too deeply; {remedy}") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} is not a JSON object; {remedy}")
        return cls(values, path)

    def with_defaults(self, **defaults: Any) -> "Settings":
        """For keys whose absence means something else than null does."""
        return Settings({**defaults, **self.values}, self.path)

    def show(self, key: str) -> str:
        text = json.dumps(self.values.get(key), ensure_ascii=False)
        return f"{key} {text[:MAX_SHOWN_CHARS]}{'...' * (len(text) > MAX_SHOWN_CHARS)}"

    def count(self, key: str, default: int, at_least: int = 1) -> int:
        expected = f"a whole number from {at_least} to {MAX_COUNT}"
        value = self._get(key, default, (int,), expected)
        if not at_least <= value <= MAX_COUNT:
            raise self._wrong(key, expected)
        return value

    def number(self, key: str, default: float) -> float:
        expected = "a number above 0"
        value = self._get(key, default, (int, float), expected)
        if not 0 < value <= sys.float_info.max:
            raise self._wrong(key, expected)
        return float(value)

    def switch(self, key: str, default: bool) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: str) -> str:
        return self._get(key, default, (str,), "a string")

    def items(self, key: str) -> list[Any]:
        return self._get(key, [], (list,), "a list")

    def table(self, key: str) -> "Settings":
        return Settings(self._get(key, {}, (dict,), "a JSON object"), self.path)

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        value = self.values.get(key)
        if value is not None and type(value) not in kinds:
            raise self._wrong(key, expected)
        return default if value is None else value

    def _wrong(self, key: str, expected: str) -> UserError:
        return UserError(f"{self.path} has {self.show(key)}; it must be {expected}")
