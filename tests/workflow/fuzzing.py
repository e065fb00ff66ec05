"""Damage a dump at random and compare it, with every output.

For longer than the tests do: python -m tests.workflow.fuzzing SECONDS [TARGET GOLDEN]
"""

import json
import math
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from msprobe import MsprobeError, compare
from msprobe_core.report.terminal import verdict_text
from tests.workflow.dumps import chain

ODD = [
    None, True, 0, -1, 1, 10**30, 10**400, 0.0, -1.5, 1e308, 5e-324, math.nan, math.inf, -math.inf, "", "x", "\0\ud800",
    [], [None], [[]], [1, "x"], {}, {"type": "x"}, {"type": "x", "shape": []}, {"type": "x", "value": {"a": []}},
]  # fmt: skip


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _change_value(document, generator):
    places = list(_places(document))
    if not places:
        return
    # By key first, so that a rare key is hit as often as a common one.
    key = generator.choice(sorted({str(key) if len(str(key)) < 16 else "" for _, key in places}))
    node, key = generator.choice([place for place in places if str(place[1]) == key] or places)
    other, other_key = generator.choice(places)
    action = generator.random()
    if action < 0.2:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(other[other_key] if action < 0.4 else generator.choice(ODD)))


def _change_bytes(raw, generator):
    start = generator.randrange(len(raw) + 1)
    noise = generator.choice([b"", b"\xff" * 4, b"\0" * 4, generator.randbytes(1)])
    return raw[:start] + noise + (b"" if generator.random() < 0.2 else raw[start + len(noise) :])


def damage(root, generator):
    kind = generator.choice(["dump.json"] * 6 + ["*.json*", "*.json*", "*.pt", "*.npy"])
    path = generator.choice(sorted(root.rglob(kind)) or sorted(root.rglob("*.json*")))
    raw = path.read_bytes()
    path.unlink()  # it may be a hard link
    if path.suffix in (".pt", ".npy") or generator.random() < 0.1:
        path.write_bytes(_change_bytes(raw, generator))
        return
    documents = [json.loads(part) for part in (raw.splitlines() if path.suffix == ".jsonl" else [raw])]
    for _ in range(generator.randint(1, 3)):
        _change_value(generator.choice(documents), generator)
    path.write_text("".join(json.dumps(document) + "\n" for document in documents))


def trial(target, golden, seed, files=True):
    """Returns the verdict or `refused`. Anything but a message that names the damage is raised."""
    generator = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        runs = [shutil.copytree(target, Path(scratch, "damaged")), golden]
        damage(runs[0], generator)
        runs = generator.choice([runs, runs[::-1], [runs[0]] * 2])
        options = {"xlsx": seed % 8 == 0, "diff_analyze": True, "output": Path(scratch, "out")} if files else {}
        try:
            result = compare(*runs, workers=1, write_mapping=Path(scratch, "map.yaml"), **options)
        except MsprobeError as error:
            if error.__cause__ is not None:
                raise error.__cause__ from None
            return "refused"
        assert not any("could not be diagnosed" in note for note in result.details.notes), result.details.notes
        verdict_text(result.details, None, result.code).encode()
        return result.verdict


def main(seconds, *runs):
    with tempfile.TemporaryDirectory() as scratch:
        runs = runs or (
            chain(Path(scratch, "a"), fault=1, task="tensor", killed=True),
            chain(Path(scratch, "b"), task="tensor"),
        )
        end, found, seed = time.monotonic() + float(seconds), set(), 0
        while time.monotonic() < end:
            seed += 1
            try:
                trial(*map(Path, runs), seed, files=seed % 4 == 0)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                if place[:2] not in found:
                    found.add(place[:2])
                    print(f"seed {seed}: {error!r:.300} at {place.filename}:{place.lineno}: {place.line}", flush=True)
        print(f"{seed} trials, {len(found)} faults")


if __name__ == "__main__":
    main(*sys.argv[1:])
