"""Why a measurement has no figures."""


class SetupError(Exception):
    """A server, or something that it needs, could not be had."""


class WrongAnswerError(Exception):
    """A server's answer is not what the graph must produce."""


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise WrongAnswerError(problem)
