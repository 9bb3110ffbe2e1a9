"""The figures as Markdown tables, each row with its ratio, its target and its verdict."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.results import BARE, FLOOR, MODES, OURS, OURS_DELTA, OURS_POSTGRES, PEERS, Results

Row = list[str]
Figure = float | None

_NONE = "–"
_VERDICT = ["Ratio", "Target", "Result"]
_LONG_THREADS = [
    ("`chat`", OURS, "chat"),
    ("`chat_delta`, full mode", OURS, "chat_delta"),
    ("`chat_delta`, delta mode", OURS_DELTA, "chat_delta"),
    ("`coder`", OURS, "coder"),
]
_GROWING = {
    "chat": "`chat`",
    "chat_delta": "`chat_delta`",
    "subgraph": "`chat` as a subgraph node",
    "agent": "`create_agent`",
}
_TEXT_SHAPES = {
    "chat": "`chat`",
    "string": "A string that grows",
    "subgraph": "`chat` as a subgraph node",
    "model_subgraph": "The same, with Pydantic state",
    "dataclass_subgraph": "The same, with dataclass state",
    "model_history": "A model that holds the history",
}
_FILE_SHAPES = {
    "files": "8 files of 100 kB, edited in turn",
    "large_file": "A file of 3 MB",
    "lines": "A file of 300 kB, as a list of lines",
}
_CROWDS = {
    "Bare server": BARE,
    "Aegra": "aegra",
    "Ours, SQLite": OURS,
    "Ours, Postgres": OURS_POSTGRES,
    "Ours, with the readers on another process": f"{OURS_POSTGRES}/remote",
    "Ours, SQLite, silent streams": f"{OURS}/silent",
    "Ours, Postgres, silent streams": f"{OURS_POSTGRES}/silent",
}
_SEARCHES = {
    "user": "by metadata that 20 threads have",
    "team": "by metadata that a tenth have",
    "idle": "by status `idle` (98%)",
    "interrupted": "by status `interrupted` (2%)",
    "select": "by metadata, with `select`",
}


@dataclass(frozen=True)
class Goal:
    text: str = _NONE
    least: float | None = None
    most: float | None = None

    def judge(self, value: Figure) -> Row:
        if value is None:
            return [self.text, "not measured"]
        if self.least is None and self.most is None:
            return [self.text, _NONE]
        met = (self.least or 0) <= value <= (self.most or value)
        return [self.text, "met" if met else "**missed**"]


def _at_least(ratio: float) -> Goal:
    return Goal(f"at least {ratio}x", least=ratio)


def _at_most(ratio: float, of: str = "") -> Goal:
    return Goal(f"at most {ratio}x{of}", most=ratio)


def render(results: Results) -> str:
    settings = results.settings
    sections = [
        f"{results.machine}. The run took {results.seconds / 60:.1f} minutes.",
        _table(
            "Against the peers",
            "On SQLite with default settings, unless the row says otherwise. The ratio is how "
            "many times better we are than the better peer. The floor is the graph in process, "
            "and the bare server runs it over HTTP and stores nothing.",
            ["Workload", "Floor", "Bare server", "Ours", *PEERS.values(), *_VERDICT],
            [*_short_rows(results), *_long_rows(results), *_postgres_rows(results)],
        ),
        _table(
            "Many replies at once",
            "Each has 40 tokens a second. A crowd is held if 99% of its tokens are at most 100 ms "
            f"late. A token's costs are those at {settings.get('crowd_step')} streams.",
            ["Server", "Figure", "Measured", "Target", "Result"],
            _crowd_rows(results),
        ),
        _table(
            "What Postgres spends",
            "A stream has 40 tokens a second. Behind a server, its costs include those of its run.",
            ["For each", "Source", "Reached a second", "CPU", "Transactions", "Bytes of WAL"],
            _sizing_rows(results),
        ),
        _table(
            "Growth of a turn",
            f"Turn {settings['growth_turns']:,} against a new thread's turn, streaming `updates`.",
            ["Graph", "Mode", "Bare: new, long", "Bare ratio", "New", "Long", *_VERDICT],
            _turn_growth_rows(results),
        ),
        _table(
            "Growth of the database",
            "The whole database after a clean stop, against the thread's text.",
            ["Graph", "Mode", "Turns", "Text", "Database", *_VERDICT],
            _size_growth_rows(results),
        ),
        _table(
            "Shapes of state",
            "The growth of the database, against the text or for each edit. The stream carries no "
            "state.",
            ["Shape", "Turns", "CPU a turn", "Peak memory", "Database", "Target", "Result"],
            _shape_rows(results),
        ),
        _table(
            "Images",
            "Short turns on a thread of 1 MB images. The ratio is of CPU time, to the first row.",
            ["Images", "CPU a turn", "Process has grown by", "Of that, in these turns", *_VERDICT],
            _image_rows(results),
        ),
        _table(
            "Cold threads",
            f"Threads of {settings['turns']} turns: `chat` in full mode, `chat_delta` in delta "
            "mode. The ratio is cold over warm.",
            ["Workload", "Mode", "Warm", "Cold", "Warm figure of", *_VERDICT],
            _cold_rows(results),
        ),
        _table(
            "Search",
            "A page of 10 threads.",
            ["Search", "Mode", "Small case", "Large case", *_VERDICT],
            _search_rows(results),
        ),
        _table(
            "Token gaps under load",
            "The p99 gap between the tokens of a run whose model pauses 5 ms after each.",
            ["Load", "Mode", "Quiet", "Under load", *_VERDICT],
            _gap_rows(results),
        ),
        _table(
            "Encryption",
            f"{settings['turns']} streamed turns, and the whole database after them.",
            ["Figure", "Database", "Without a key", "With one", *_VERDICT],
            _encryption_rows(results),
        ),
    ]
    if results.errors:
        failures = (f"- `{key}`: {' '.join(text.split())}" for key, text in results.errors.items())
        sections.append("### Failures\n\n" + "\n".join(failures))
    return "\n\n".join(filter(None, sections)) + "\n"


def _short_rows(results: Results) -> Iterator[Row]:
    threads = results.settings["threads"]
    for label, figure, goal in [
        ("Short turn, p50", "turn_ms", _at_least(8)),
        ("First token, p50", "first_token_ms", _at_least(6)),
        (f"Runs/s on {threads} threads", "runs_per_s", _at_least(8)),
        ("Server CPU for each of those runs", "run_cpu_ms", Goal()),
        ("Tokens/s", "tokens_per_s", _at_least(2.5)),
    ]:
        yield _versus(results, label, "short/{}", figure, goal)


def _long_rows(results: Results) -> Iterator[Row]:
    turns = results.settings["turns"]
    below_both = Goal("below both peers", least=1)
    for title, figure, chat_goal, coder_goal in [
        (f"Turn {turns}, streaming `updates`", f"turn_{turns}_ms", _at_least(10), Goal()),
        (f"State at turn {turns}", "state_ms", _at_least(8), Goal()),
        ("10 history rows", "history_ms", _at_least(8), Goal()),
        ("Whole database", "times_text", _at_most(4, " the text"), _at_most(6, " the text")),
        ("Peak memory", "peak_mb", below_both, below_both),
    ]:
        for thread, ours, graph in _LONG_THREADS:
            goal = coder_goal if graph == "coder" else chat_goal
            yield _versus(results, f"{title}: {thread}", f"long/{{}}/{graph}", figure, goal, ours)


def _postgres_rows(results: Results) -> Iterator[Row]:
    for title, figure in [
        ("short turn", "turn_ms"),
        ("first token", "first_token_ms"),
        ("runs/s", "runs_per_s"),
    ]:
        label = f"On Postgres, against Aegra: {title}"
        yield _versus(results, label, "short/{}", figure, _at_least(4), OURS_POSTGRES, ["aegra"])


def _crowd_rows(results: Results) -> Iterator[Row]:
    bare = results.get(f"crowd/{BARE}", "held")
    as_bare = Goal() if bare is None else Goal("at least the bare server's", least=bare)
    for server, key in _CROWDS.items():
        is_ours = key.startswith(OURS)
        goals = {
            "held": ("Streams held", as_bare),
            "token_us": ("CPU for each token", Goal()),
            "late_ms": (
                "99% of tokens are later by at most",
                Goal("at most 150 ms", most=150) if key.endswith("remote") else Goal(),
            ),
            "token_commits": ("Transactions for each token", Goal("at most 0.05", most=0.05)),
            "token_writes": ("Of those, with a transaction id", Goal()),
            "token_wal": ("Bytes of WAL for each token", Goal("at most 120", most=120)),
            "core_percent": ("Share of a core", Goal("at most 5%", most=5)),
            "stream_kb": ("Memory for each stream", Goal("at most 150 kB", most=150)),
        }
        for figure, (label, goal) in goals.items():
            if (value := results.get(f"crowd/{key}", figure)) is not None:
                verdict = (goal if is_ours else Goal()).judge(value)
                yield [server, label, _show(value, figure), *verdict]


def _sizing_rows(results: Results) -> Iterator[Row]:
    served, load = f"sizing/{OURS_POSTGRES}/served", f"sizing/{OURS_POSTGRES}/load"
    for label, key, name, times, rate in [
        ("Turn", served, "turn", 1, ""),
        ("Turn", load, "turn", 1, "turns_per_s"),
        ("Second of a stream", f"crowd/{OURS_POSTGRES}", "token", 40, ""),
        ("Second of a stream", load, "stream", 1, "streams_per_s"),
        ("Deleting and vacuuming that second", load, "cleanup", 1, ""),
    ]:
        costs = [(results.get(key, f"{name}_{k}"), k) for k in ("cpu_ms", "commits", "wal")]
        shown = (_show(cost and cost * times, kind) for cost, kind in costs)
        source = "No graphs" if key == load else "A server"
        yield [label, source, _show(results.get(key, rate), "rate"), *shown]
    label = f"Poll of one process, with {results.settings.get('sizing_streams', 0):,} live runs"
    yield [label, "No graphs", _NONE, _show(results.get(load, "poll_ms")), _NONE, _NONE]


def _versus(
    results: Results,
    label: str,
    key: str,
    figure: str,
    goal: Goal,
    server: str = OURS,
    rivals: Iterable[str] = PEERS,
) -> Row:
    floor, bare, ours = (results.get(key.format(name), figure) for name in (FLOOR, BARE, server))
    peers = {name: results.get(key.format(name), figure) for name in rivals}
    known = [value for value in peers.values() if value is not None]
    if figure.endswith("_per_s"):
        ratio = _ratio(ours, max(known, default=None))
    else:
        ratio = _ratio(min(known, default=None), ours)
    target, verdict = goal.judge(ours if figure == "times_text" else ratio)
    if verdict == "met" and figure != "times_text" and len(known) < len(peers):
        verdict = "met against one peer"
    shown = (_show(value, figure) for value in (floor, bare, ours, *map(peers.get, PEERS)))
    return [label, *shown, _times(ratio), target, verdict]


def _turn_growth_rows(results: Results) -> Iterator[Row]:
    for graph, label in _GROWING.items():
        new, old = (results.get(f"growth/{BARE}/{graph}", f) for f in ("new_ms", "old_ms"))
        bare = [f"{_show(new)}, {_show(old)}" if new else _NONE, _times(_ratio(old, new))]
        for server, (mode, _) in MODES.items():
            pair = _pair(results, f"growth/{server}/{graph}", "new_ms", "old_ms", _at_most(1.5))
            yield [label, mode, *bare, *pair]


def _size_growth_rows(results: Results) -> Iterator[Row]:
    for graph, label in _GROWING.items():
        for server, (mode, _) in MODES.items():
            key = f"growth/{server}/{graph}"
            turns = results.get(key, "turns")
            pair = _pair(results, key, "text_bytes", "stored_bytes", _at_most(4))
            yield [label, mode, _show(turns, "turns"), *pair]


def _shape_rows(results: Results) -> Iterator[Row]:
    for shape, label in (_TEXT_SHAPES | _FILE_SHAPES).items():
        get = partial(results.get, f"shapes/{OURS}/{shape}")
        for turns in results.settings.get("shape_turns", ()):
            size = _ratio(get(f"stored_{turns}_bytes"), get(f"text_{turns}_bytes"))
            unit, goal = "text", _at_most(4, " the text")
            if shape in _FILE_SHAPES:
                size, unit, goal = get(f"turn_{turns}_kb"), "kb", Goal("at most 16 kB", most=16)
            costs = _show(get(f"cpu_{turns}_ms")), _show(get(f"peak_{turns}_mb"), "mb")
            yield [label, f"{turns:,}", *costs, _show(size, unit), *goal.judge(size)]


def _image_rows(results: Results) -> Iterator[Row]:
    get = partial(results.get, f"shapes/{OURS}/images")
    sizes = results.settings.get("image_megabytes", ())
    for size, goal in zip(sizes, [Goal(), _at_most(3), Goal()], strict=False):
        cpu = get(f"cpu_{size}_ms")
        memory = (_show(get(f"{figure}_{size}_mb"), "mb") for figure in ("grown", "drift"))
        ratio = _ratio(cpu, get(f"cpu_{sizes[0]}_ms"))
        yield [f"{size} MB", _show(cpu), *memory, _times(ratio), *goal.judge(ratio)]


def _cold_rows(results: Results) -> Iterator[Row]:
    rotation = f"{results.settings['copies']} threads in rotation"
    warm_turn = f"turn_{results.settings['turns']}_ms"
    for label, figure, warm_figure in [
        ("First state read after a restart", "restart_state_ms", "state_ms"),
        ("First turn after a restart", "restart_turn_ms", warm_turn),
        (f"{rotation}: state", "rotation_state_ms", "state_ms"),
        (f"{rotation}: turn", "rotation_turn_ms", warm_turn),
        (f"{rotation}: peak memory", "rotation_peak_mb", "peak_mb"),
    ]:
        for server, (mode, graph) in MODES.items():
            is_read = warm_figure == "state_ms"
            warm_servers = list(PEERS) if is_read else [server]
            known = [results.get(f"long/{name}/{graph}", warm_figure) for name in warm_servers]
            warm, cold = (
                min(filter(None, known), default=None),
                results.get(f"cold/{server}", figure),
            )
            whose, goal = ("the better peer", _at_most(1)) if is_read else ("ours", Goal())
            ratio = _ratio(cold, warm)
            shown = [_show(warm, figure), _show(cold, figure)]
            yield [label, mode, *shown, whose, _times(ratio), *goal.judge(ratio)]


def _search_rows(results: Results) -> Iterator[Row]:
    sizes = "{few_threads:,} against {many_threads:,} threads".format(**results.settings)
    for kind, label in _SEARCHES.items():
        for server, (mode, _) in MODES.items():
            figures = f"{kind}_few_ms", f"{kind}_many_ms"
            pair = _pair(results, f"search/{server}", *figures, _at_most(3))
            yield [f"{sizes}, {label}", mode, *pair]
    goal = Goal("loads no values (at most 1.5x)", most=1.5)
    for server, (mode, _) in MODES.items():
        pair = _pair(results, f"cold/{server}", "select_empty_ms", "select_long_ms", goal)
        yield ["Empty threads against cold long ones, with `select`", mode, *pair]


def _gap_rows(results: Results) -> Iterator[Row]:
    for label, figure in [
        (f"{results.settings['streams']} streams open", "crowded_ms"),
        ("A client polling search and deep history", "polled_ms"),
    ]:
        for server, (mode, _) in MODES.items():
            yield [label, mode, *_pair(results, f"gaps/{server}", "quiet_ms", figure, _at_most(3))]


def _encryption_rows(results: Results) -> Iterator[Row]:
    threads = {"new": "each on a new thread", "chat": "one `chat`", "coder": "one `coder`"}
    for title, unit, most in [("Turn", "ms", 1.15), ("Size", "bytes", 1.3)]:
        for variant, label in threads.items():
            for server, database in [(OURS, "SQLite"), (OURS_POSTGRES, "Postgres")]:
                key, figures = (
                    f"encryption/{server}/{variant}",
                    (f"clear_{unit}", f"encrypted_{unit}"),
                )
                yield [
                    f"{title}: {label}",
                    database,
                    *_pair(results, key, *figures, _at_most(most)),
                ]


def _pair(results: Results, key: str, base: str, figure: str, goal: Goal) -> Row:
    first, second = results.get(key, base), results.get(key, figure)
    ratio = _ratio(second, first)
    return [_show(first, base), _show(second, figure), _times(ratio), *goal.judge(ratio)]


def _ratio(top: Figure, bottom: Figure) -> Figure:
    return top / bottom if top is not None and bottom else None


def _times(ratio: Figure) -> str:
    return _NONE if ratio is None else f"{_number(ratio)}x"


def _number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _show(value: Figure, figure: str = "ms") -> str:
    if value is None:
        return _NONE
    match figure.rpartition("_")[2]:
        case "ms":
            return f"{_number(value)} ms"
        case "us":
            return f"{value:,.0f} µs"
        case "percent":
            return f"{value:.1f}%"
        case "commits" | "writes":
            return f"{value:.3f}"
        case "mb":
            return f"{value:,.0f} MB"
        case "kb":
            return f"{_number(value)} kB"
        case "bytes":
            return f"{_number(value / 1e6)} MB"
        case "text":
            return f"{_times(value)} text"
        case _:
            return f"{value:,.0f}"


def _table(title: str, note: str, header: Row, rows: Iterable[Row]) -> str:
    """Return nothing for a table of which no row was measured."""
    rows = list(rows)
    if not any(cell.endswith((" ms", " MB")) for row in rows for cell in row[1:]):
        return ""
    lines = (f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    return f"### {title}\n\n{note}\n\n" + "\n".join(lines)
