"""Changes that know a format's words, and so get further than flipped bits do."""

import json
from copy import deepcopy

ODD = [None, True, False, 0, -1, 1, 2, 1.5, 1e308, 10**30, "", " ", "x", "*", "\0", "é", "\ud83d"]
ODD += [[], {}, [[]], [{}], [None], [1], ["x"], {"x": 1}, {"": None}]


def of_text(words):
    """Puts in a word, cuts a piece out or repeats one."""
    words = [it if isinstance(it, bytes) else it.encode() for it in words]

    def mutate(data, dice):
        start = dice.randint(0, len(data))
        end = start + dice.choice([0, 0, 1, 2, 8])
        piece = dice.choice([*dice.choices(words, k=4), b"", data[start:end] * 2])
        return data[:start] + piece + data[end:]

    return mutate


def of_json(seeds, more=()):
    """For a JSON value on each line. Puts odd values, or parts of the seeds, in other places."""
    known = [json.loads(line) for seed in seeds for line in seed.splitlines()]
    pairs = [(key, holder[key]) for holder, key in places(known) if isinstance(key, str)]
    values = [*ODD, *more]

    def mutate(data, dice):
        try:
            lines = [json.loads(line) for line in data.splitlines()]
            holder, key = dice.choice([*places(lines)])
        except (ValueError, IndexError, RecursionError):
            return dice.choice(seeds)
        name, value = deepcopy(dice.choice(pairs))
        match dice.randrange(8):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[name] = value
            case 2 if isinstance(holder, dict):
                holder[dice.choice([name, key.upper(), key.title()])] = holder[key]
            case 1 | 2:
                lines.insert(dice.randint(0, len(lines)), dice.choice(known))
            case 3:
                holder[key] = dice.choice([value, [holder[key]], [holder[key], value]])
            case 4:
                holder[key] = dice.choice([it for its, it in pairs if its == key] or [value])
            case _:
                holder[key] = dice.choice(values)
        return "\n".join(map(json.dumps, lines)).encode()

    return mutate


def places(value):
    """Each list or mapping in it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def fields(data, count):
    """So many texts, one a line. The last has all the rest."""
    found = data.decode(errors="replace").split("\n", count - 1)
    return found + [""] * (count - len(found))


def lines_of(*values):
    return "\n".join(map(json.dumps, values)).encode()
