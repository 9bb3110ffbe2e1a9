"""The sizes of the workloads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    #: A timed loop ends at its count, or after this long if it has three samples.
    seconds: float = 6
    samples: int = 200
    tokens: int = 5000
    token_runs: int = 5
    threads: int = 32
    rounds: int = 10
    turns: int = 300
    #: The turns that stand for "turn N" are this many, up to N.
    window: int = 10
    reads: int = 20
    #: Earlier points of the plot, for turn cost and for size.
    timed_turns: tuple[int, ...] = (10, 100, 200)
    sized_turns: tuple[int, ...] = (30, 100)
    growth_turns: int = 1000
    growth_pairs: int = 40
    growth_size_turns: int = 3000
    copies: int = 200
    restarts: int = 3
    few_threads: int = 1000
    many_threads: int = 100_000
    streams: int = 500
    gap_tokens: int = 800


QUICK = Settings(
    seconds=1,
    samples=20,
    tokens=1000,
    token_runs=3,
    rounds=2,
    turns=20,
    window=4,
    reads=5,
    timed_turns=(5,),
    sized_turns=(5,),
    growth_turns=40,
    growth_pairs=10,
    growth_size_turns=60,
    copies=20,
    restarts=1,
    few_threads=500,
    many_threads=3000,
    streams=50,
    gap_tokens=150,
)
