"""What `shardeck index` has scanned so far. It outlasts a kill, and is a part's whole result."""

import glob
import json
import sqlite3
from pathlib import Path
from typing import Any


class Journal:
    """It writes its own file, and also reads the others that lie beside the manifest."""

    def __init__(self, manifest: str, part: tuple[int, int] | None) -> None:
        self.path = manifest + (".part-{}-of-{}".format(*part) if part else ".part")
        self._own = _connected(self.path, "rwc")
        # Another part may still be at work.
        others = [] if part else glob.glob(f"{glob.escape(manifest)}.part-*[0-9]")
        self._paths = [self.path, *others]
        self._holders: dict[str, str] = {}
        self._latest = self.path, self._own
        for path in self._paths:
            self._holders |= {key: path for (key,) in self._ask(path, "SELECT key FROM scans")}

    def _ask(self, path: str, query: str, *values: Any) -> list[Any]:
        if path != self.path and self._latest[0] != path:
            self._close_latest()
            self._latest = path, _connected(path, "rw")
        return (
            (self._own if path == self.path else self._latest[1]).execute(query, values).fetchall()
        )

    def _close_latest(self) -> None:
        if self._latest[1] is not self._own:
            self._latest[1].close()

    def __contains__(self, key: str) -> bool:
        return key in self._holders

    def add(self, key: str, facts: Any, ends: bytes) -> None:
        self._own.execute("REPLACE INTO scans VALUES (?, ?, ?)", (key, json.dumps(facts), ends))
        self._holders[key] = self.path

    def commit(self) -> None:
        self._own.commit()

    def facts(self, key: str) -> Any:
        return json.loads(self._value("facts", key))

    def ends(self, key: str) -> bytes:
        return bytes(self._value("ends", key))

    def _value(self, column: str, key: str) -> Any:
        return self._ask(self._holders[key], f"SELECT {column} FROM scans WHERE key = ?", key)[0][0]

    def close(self) -> None:
        self.commit()
        self._close_latest()
        self._own.close()

    def remove(self) -> None:
        for path in self._paths:
            Path(path).unlink(missing_ok=True)


def _connected(path: str, mode: str) -> sqlite3.Connection:
    try:
        # A cluster's file system may have no locks, and each file has only one writer.
        connection = sqlite3.connect(f"{Path(path).as_uri()}?mode={mode}&nolock=1", uri=True)
        connection.execute("CREATE TABLE IF NOT EXISTS scans (key PRIMARY KEY, facts, ends)")
    except sqlite3.Error as error:
        raise ValueError(
            f"{path} cannot be used ({error}): remove it, and run this again"
        ) from None
    return connection
