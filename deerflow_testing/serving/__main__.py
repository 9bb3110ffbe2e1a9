import gc

from deerflow_testing.serving.parent import Parent

gc.set_threshold(200_000)  # as the command does, for a quicker start
parent = Parent()  # first, so that the slow imports already end with the tests' process

import deerflow_cli  # noqa: E402, F401 - it exits if `deerflow` is a project's own package
from deerflow_testing.serving.launching import serve  # noqa: E402

serve(parent)
