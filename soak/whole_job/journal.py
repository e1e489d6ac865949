"""What a rank did in one life of the job, an event to a line."""

import hashlib
import json
import time

from soak._runs import steps_of


def note(folder, event, **details):
    with open(folder / "journal.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), **details}) + "\n")


def events(folder, kind):
    path = folder / "journal.jsonl"
    return [each for each in steps_of(path) if each["event"] == kind] if path.exists() else []


def digest(tensors):
    hashed = hashlib.sha256()
    for name in sorted(tensors):
        hashed.update(name.encode())
        hashed.update(tensors[name].detach().contiguous().numpy())
    return hashed.hexdigest()
