"""The sizes of the workloads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    #: Compared servers take turns in this many rounds, for a burst of samples each.
    rounds: int = 10
    #: A burst ends at its count, or after this long.
    seconds: float = 0.5
    short_burst: int = 20
    long_burst: int = 2
    tokens: int = 5000
    token_rounds: int = 5
    threads: int = 32
    thread_turns: int = 10
    thread_rounds: int = 3
    turns: int = 300
    #: Earlier points of the plot, for turn cost and for size.
    timed_turns: tuple[int, ...] = (30, 100)
    sized_turns: tuple[int, ...] = (30, 100)
    growth_turns: int = 1000
    growth_pairs: int = 40
    growth_size_turns: int = 3000
    shape_turns: tuple[int, ...] = (100, 1000)
    #: The turns before each of those points that are measured.
    shape_window: int = 40
    image_megabytes: tuple[int, ...] = (4, 40, 400)
    copies: int = 200
    restarts: int = 7
    few_threads: int = 1000
    many_threads: int = 100_000
    searches: int = 40
    streams: int = 500
    gap_tokens: int = 800
    crowd_tokens: int = 320
    #: The smallest crowd, and by how much each is larger than the last.
    crowd_step: int = 25
    crowd_limit: int = 400
    crowd_rounds: int = 3
    silent_streams: int = 2000
    silent_seconds: float = 20
    sizing_turns: int = 30
    sizing_streams: int = 10_000
    sizing_seconds: int = 10


QUICK = Settings(
    rounds=2,
    short_burst=10,
    tokens=1000,
    token_rounds=2,
    thread_turns=2,
    thread_rounds=1,
    turns=20,
    timed_turns=(6,),
    sized_turns=(5,),
    growth_turns=40,
    growth_pairs=10,
    growth_size_turns=60,
    shape_turns=(16, 32),
    shape_window=8,
    image_megabytes=(1, 4),
    copies=20,
    restarts=1,
    few_threads=500,
    many_threads=3000,
    searches=10,
    streams=50,
    gap_tokens=150,
    crowd_tokens=40,
    crowd_step=5,
    crowd_limit=10,
    crowd_rounds=1,
    silent_streams=50,
    silent_seconds=2,
    sizing_turns=2,
    sizing_streams=200,
    sizing_seconds=2,
)
