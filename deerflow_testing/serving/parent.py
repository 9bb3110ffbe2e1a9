"""The tests' process, as the server sees it."""

import json
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any

from deerflow_testing.postgres import drop_database
from deerflow_testing.process import ANSWER_MARK, kill_group

#: How long an orphaned server may try to drop its database.
_CLEANUP_SECONDS = 5


class Parent:
    def __init__(self) -> None:
        # The project's code gets an empty stdin, and prints to the log.
        self._commands, self._answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        #: The server's options, and its scratch folder, database, port and secret.
        self.launch: dict[str, Any] = json.loads(self._commands.readline())
        #: Takes a command, and must not block.
        self.on_command: Callable[[str], object] = lambda _: None
        threading.Thread(target=self._listen, daemon=True).start()

    def answer(self, **fields: Any) -> None:
        os.write(self._answers, ANSWER_MARK + json.dumps(fields).encode() + b"\n")

    def _listen(self) -> None:
        try:
            for line in self._commands:
                self.on_command(json.loads(line)["command"])
            # The tests' process has died, and will not clean up.
            threading.Timer(_CLEANUP_SECONDS, kill_group, [os.getpid()]).start()
            if postgres := self.launch["postgres"]:
                drop_database(postgres, self.launch["database_url"])
        finally:
            shutil.rmtree(self.launch["scratch"], ignore_errors=True)
            kill_group(os.getpid())
