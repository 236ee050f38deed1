"""Ways to damage a checkpoint. Each takes its bytes and a `random.Random`, and returns other bytes."""

import json
import pickletools

import onnx

from tests.fuzz.checkpoint_samples import unzipped, zipped

NUMBERS = [0, 1, -1, 3, 65_537, 2 * 10**8, 2**31 - 1]
JSON_VALUES = [*NUMBERS, 10**400, 0.5, float("nan"), None, True, "", "x", "\ud800", [], [1], [[]], {}, {"config": {}}]


def flip(content, rng):
    place = rng.randrange(len(content))
    return content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]


def truncate(content, rng):
    return content[: rng.randrange(len(content))]


def splice(content, rng):
    place, source, length = rng.randrange(len(content)), rng.randrange(len(content)), rng.choice([1, 2, 4, 8, 64])
    piece = rng.choice([content[source : source + length], bytes(length), b"\xff" * length, rng.randbytes(length)])
    return content[:place] + piece + content[place + rng.choice([0, length, length, 2 * length]) :]


def restructure(content, rng):
    """Damage to one part, in a container that stays valid, checksums included."""
    if content[8:10] == b'{"':
        return _edit_safetensors(content, rng)
    if content.startswith(b"PK"):
        return _edit_member(content, rng)
    if content.startswith(b"\x08"):
        return _edit_onnx(content, rng)
    if content.startswith(b"\x80"):
        return _edit_pickle(content, rng)
    if content.startswith(b'{"'):
        return _edit_json(content, rng)
    return _edit_hdf5(content, rng)


BLIND = (flip, truncate, splice)
DAMAGES = (*BLIND, restructure)


def _edit_member(content, rng):
    members = unzipped(content)
    structured = [name for name in members if name.endswith((".pkl", "config.json", ".h5"))]
    if structured and rng.random() < 0.7:
        name = rng.choice(structured)
        members[name] = restructure(members[name], rng)
    else:
        name = rng.choice([*members])
        members[name] = rng.choice(BLIND)(members[name], rng)
    return zipped({name: member for name, member in members.items() if member})


def _edit_json(content, rng):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    parent, key = rng.choice([*places(document := json.loads(content))])
    parent[key] = rng.choice(JSON_VALUES)
    if rng.random() < 0.1:
        del parent[key]
    return json.dumps(document).encode()


def _edit_safetensors(content, rng):
    end = 8 + int.from_bytes(content[:8], "little")
    header = _edit_json(content[8:end], rng)
    return len(header).to_bytes(8, "little") + header + content[end:]


def _edit_hdf5(content, rng):
    """Most of the file is padding, so this overwrites a word that is in use: a size, an address or a type."""
    used = [place for place in range(0, len(content), 8) if any(content[place : place + 8])]
    place, source = rng.choice(used), rng.choice(used)
    word = rng.choice(
        [
            flip(content[place : place + 8], rng),
            content[source : source + 8],
            rng.choice(NUMBERS).to_bytes(8, "little", signed=True),
        ]
    )
    return content[:place] + word + content[place + 8 :]


def _edit_pickle(content, rng):
    """One instruction goes, or becomes a number or another instruction. The stream is only listed, never run."""
    instructions, start = [], 0
    while content[start : start + 2] == b"\x80\x02":  # the legacy format has several pickles in a row
        starts = [start + place for _, _, place in pickletools.genops(content[start:])]
        start = starts[-1] + 1
        instructions += map(slice, starts, [*starts[1:], start])
    old = rng.choice(instructions)
    number = b"J" + rng.choice(NUMBERS).to_bytes(4, "little", signed=True)
    return content[: old.start] + rng.choice([b"", number, content[rng.choice(instructions)]]) + content[old.stop :]


def _edit_onnx(content, rng):
    def fields(message):
        for field, value in message.ListFields():
            yield message, field.name
            if field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from fields(inner)

    message, name = rng.choice([*fields(model := onnx.load_from_string(content))])
    value = getattr(message, name)
    if rng.random() < 0.3 or hasattr(value, "ListFields"):
        message.ClearField(name)
    elif name == "dims":
        value[:] = rng.choices(NUMBERS, k=rng.randint(1, 2))
    elif isinstance(value, str | bytes):
        setattr(message, name, value[: rng.randrange(len(value) + 1)])
    elif isinstance(value, float):
        setattr(message, name, rng.choice([*NUMBERS, float("nan")]))
    elif isinstance(value, int):
        setattr(message, name, rng.randrange(15 if name == "type" else 30))  # the attribute types; past the data types
    else:
        del value[rng.randrange(len(value))]
    return model.SerializeToString()
