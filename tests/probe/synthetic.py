"""Seeded series of heap sizes whose truth is known, and recordings made from such series."""

import numpy as np
from scipy import signal

from safeclient.probe._recording import COLUMNS, Recording, header

MIB = 2**20
SECONDS = 40.0


def times(random, seconds=SECONDS):
    """When the sampler would look."""
    pause = max(0.2, seconds / 900)
    t = np.cumsum(pause * random.uniform(0.6, 1.4, int(2 * seconds / pause)))
    return t[t < seconds] - t[0]


def white(random, t):
    return random.normal(0, random.uniform(0.5, 8), len(t))


def scratch(random, t):
    return random.uniform(0, random.uniform(5, 50), len(t))


def wander(random, t):
    """Noise that remembers for up to 4 s."""
    memory = np.exp(-0.2 / random.uniform(0.5, 4))
    shocks = random.normal(0, random.uniform(1, 6) * np.sqrt(1 - memory**2), len(t) + 100)
    return signal.lfilter([1], [1, -memory], shocks)[100:]


def sawtooth(random, t, longest=0.5):
    period = t[-1] * random.uniform(0.04, longest)
    return random.uniform(20, 200) * (t / period % 1)


def spikes(random, t):
    starts = random.uniform(0, t[-1], random.integers(1, 9))
    return sum(random.uniform(30, 300) * ((t > s) & (t < s + t[-1] / 30)) for s in starts)


def dips(random, t):
    return random.uniform(20, 100) * (random.random(len(t)) > 0.04)


def waves(random, t):
    period = t[-1] * random.uniform(0.05, 0.6)
    return random.uniform(5, 60) * np.sin(2 * np.pi * (t / period + random.random()))


def filling(random, t):
    return random.uniform(30, 500) * np.minimum(t / t[-1] / random.uniform(0.1, 0.75), 1)


def saturating(random, t):
    return random.uniform(30, 500) * (1 - np.exp(-t / t[-1] / random.uniform(0.05, 0.3)))


def one_offs(random, t):
    starts = random.uniform(0, t[-1], random.integers(1, 3))
    return sum(random.uniform(10, 200) * (t > start) for start in starts)


def ratchet(random, t):
    """An allocator that keeps its largest request so far."""
    return np.maximum.accumulate(random.exponential(random.uniform(1, 6), len(t)))


def flat(random, t):
    return 0 * t


HEALTHY = (flat, sawtooth, spikes, dips, waves, filling, saturating, one_offs, ratchet)
NOISES = (flat, white, scratch, wander)


def base(random, t):
    """Start-up to 150 to 600 MiB, and a little jitter."""
    start_up = np.minimum(t / random.uniform(0.5, 6), 1)
    return random.uniform(150, 600) * start_up + random.normal(0, 0.1, len(t))


def healthy(seed, seconds=SECONDS):
    """The name of the shape, the times and the MiB."""
    random = np.random.default_rng(seed)
    shape, noise = HEALTHY[seed % len(HEALTHY)], NOISES[seed // len(HEALTHY) % len(NOISES)]
    t = times(random, seconds)
    y = base(random, t) + shape(random, t) + noise(random, t)
    return f"{shape.__name__} with {noise.__name__}", t, y


def steady(random, t):
    rate = random.uniform(1, 10)
    return rate, rate * t


def slow_under_noise(random, t):
    rate = random.uniform(0.7, 2)
    return rate, rate * t + (white, scratch)[random.integers(2)](random, t)


def in_steps(random, t):
    rate, period = random.uniform(2, 10), t[-1] * random.uniform(0.05, 0.25)
    return rate, rate * period * np.floor(t / period + random.random())


def late(random, t):
    rate = random.uniform(3, 10)
    return rate, rate * np.maximum(t - t[-1] * random.uniform(0.3, 0.7), 0)


def under_sawtooth(random, t):
    rate = random.uniform(2, 10)
    return rate, rate * t + sawtooth(random, t, longest=0.2)


def under_spikes(random, t):
    rate = random.uniform(1, 10)
    return rate, rate * t + spikes(random, t)


def after_filling(random, t):
    rate = random.uniform(2, 10)
    return rate, rate * t + 300 * np.minimum(t / t[-1] / random.uniform(0.1, 0.5), 1)


def with_one_offs(random, t):
    rate = random.uniform(2, 10)
    return rate, rate * t + one_offs(random, t)


LEAKS = (
    steady,
    slow_under_noise,
    in_steps,
    late,
    under_sawtooth,
    under_spikes,
    after_filling,
    with_one_offs,
)


def leaking(seed, seconds=SECONDS):
    """The name of the shape, the times, the MiB and the planted rate."""
    random = np.random.default_rng(seed)
    shape, t = LEAKS[seed % len(LEAKS)], times(random, seconds)
    rate, y = shape(random, t)
    return shape.__name__, t, base(random, t) + y, rate


def process(id=0, role="main", rank=None, parent=None, alive=None, **columns):
    """A process for `events`. A column is a number or an array over all the times."""
    facts = {"id": id, "pid": 100 + id, "parent": parent, "role": role, "rank": rank}
    facts |= {"command": "python train.py", "forked": role == "worker", "descriptor_limit": 1024}
    defaults = {"anon": 200 * MIB, "descriptors": 10, "threads": 1}
    return facts, alive, dict.fromkeys(COLUMNS[: COLUMNS.index("cuda")], 0) | defaults | columns


def with_agent(in_use=0, free=0, other=0, allocator="glibc", **columns):
    """A main process whose heap has these MiB in each band, above those of any interpreter."""
    bands = {"malloc_used": 200 + in_use, "malloc_free": 10 + free, "other": 20 + other}
    bands = {name: mib * MIB for name, mib in bands.items()} | {"python_used": 0, "python_free": 0}
    bands |= {"other_mapped": bands["other"], "place": 0, "training": 0} | columns
    anon = sum(bands[name] for name in ("malloc_used", "malloc_free", "python_used", "other"))
    facts, alive, columns = process(anon=anon, **bands)
    return facts | {"allocator": allocator}, alive, columns


def events(t, *processes, host="node", agent=None, in_process=False, **job):
    job = {"memory_limit": 64 * 1024 * MIB, "memory_left": 10_000 * MIB} | job
    yield header(host, 0.0, "python train.py", agent, in_process)
    yield from ({"process": facts} for facts, _, _ in processes)

    def at(value, index):
        return None if value is None else float(value[index] if np.ndim(value) else value)

    for index, time in enumerate(t):
        rows = {
            facts["id"]: [at(columns.get(name), index) for name in COLUMNS]
            for facts, alive, columns in processes
            if alive is None or alive[index]
        }
        readings = {name: at(value, index) for name, value in job.items()}
        yield {"time": float(time), "job": readings, "processes": rows}
    yield {"end": {"exited": True, "status": 0}}


def recording(t, *processes, **options):
    stream = events(t, *processes, **options)
    made = Recording(next(stream))
    for event in stream:
        made.add(event)
    return made


def heap_recording(t, mib):
    return recording(t, process(anon=mib * MIB))


_COUNTS = {"sessions": 9, "clients": 9, "nodes": 200}
_SIZES = {"size": 99 * MIB, "objects": 99 * MIB, "used": MIB, "pinned": 99 * MIB}
_HOLDER = {"name": "kept", "item_type": "bytes", "items": 99, "gained": 50, "size": 99 * MIB}
_TEXTS = {"train.py:1": "kept.append(batch)"}
# What `--explain` and memray might see in the process that `process()` makes.
INSIGHT = {
    "insight": {
        "pid": 100,
        "parent": 1,
        "copied": 0,
        "frozen": 0,
        "counts": _COUNTS,
        "counts_before": _COUNTS,
        "boto_source": "train.py:1",
        "graph_source": None,
        "cycles": [{"source": None, "items": 99, "size": MIB}],
        "containers": [
            {"name": "kept", "items": 99_999, "graphs": True, "turns_over": True, **_SIZES}
        ],
        "holders": [_HOLDER | {"seconds": 9.5, "rises": 4, "source": "train.py:1", "inside": None}],
        "lines": [["train.py:1", MIB]],
        "inside": {"train.py:1": "numpy"},
        "traced_seconds": 1.5,
        "texts": _TEXTS,
    }
}
_ALLOCATION = {"source": "train.py:1", "function": "grow", "library": None, "size": MIB}
ATTACHMENT = {
    "attachment": {"pid": 100, "seconds": 10, "allocations": [_ALLOCATION], "texts": _TEXTS}
}
