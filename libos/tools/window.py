"""The part of a conversation that is sent to the model.

It grows at its end until it nearly fills the window, and then loses half at once, so that most
requests start with all of the one before. That depends only on recorded replies and errors.
"""

from libos import limits
from libos.models.draft import BYTES_PER_TOKEN, Json, estimate, whole
from libos.tools.builtin import NOTE_CHARS
from libos.tools.handles import Shelf

LEAST_RESULT_CHARS = 1000
FULL = 0.8  # of the window; the rest is for the reply

EARLIER = "earlier"
GO_ON = "Your reply was cut off at the length limit. Continue exactly where it stopped."
_NOTE = (
    "[Your earlier turns no longer fit here, but what you did in them is done. read_result and "
    f"search_result have their {{}} characters, with handle={EARLIER}.]"
)


def size(value: object) -> int:
    return estimate(value) * BYTES_PER_TOKEN


class Window:
    def __init__(self, messages: list[Json], tokens: int | None) -> None:
        self._messages = messages
        self._tokens = tokens or limits.WINDOW_TOKENS
        self._rate: float = BYTES_PER_TOKEN
        self.shelf = Shelf(self._result_room())
        roles = [message.get("role") for message in messages]
        self._taken = roles.index("user") + 1 if "user" in roles else len(roles)
        self._head = messages[: self._taken]  # the instructions and the goal
        self._asked: list[Json] = []  # the user's latest message, once its turn has gone
        self._turns: list[list[Json]] = []  # each a message, and the results of its tool calls
        self._held = sum(map(size, self._head))
        self._tools = 0
        self._ids: dict[str, str] = {}  # of tool calls: what each was last sent as

    def view(self) -> list[Json]:
        head = [*self._head, *self._asked]
        if earlier := self.shelf.texts.get(EARLIER):
            note, said = _NOTE.format(len(earlier)), head[-1]["content"]
            # Some chat templates refuse two messages of the user's in a row.
            text = isinstance(said, str)
            both = f"{said}\n\n{note}" if text else [*said, {"type": "text", "text": note}]
            head[-1] = {**head[-1], "content": both}
        return head + [message for turn in self._turns for message in turn]

    def fit(self, tools: list[Json]) -> None:
        """Take in the new messages, and make room if need be."""
        for message in self._messages[self._taken :]:
            if message.get("role") != "tool" or not self._turns:
                self._turns.append([])
            self._turns[-1].append(sent := self._distinct(message))
            self._held += size(sent)
        self._taken, self._tools = len(self._messages), size(tools)
        fixed = sum(map(size, self._head))
        full = int(FULL * self._tokens * self._rate)
        room = max(full - fixed - self._tools, full // 4)
        if self._held - fixed > room:
            self._cut(room)

    def _distinct(self, message: Json) -> Json:
        """Ids that are made from a request's length come round again, which an API refuses."""
        ids = self._ids
        if calls := message.get("tool_calls"):
            for id in (call["id"] for call in calls):
                ids[id] = f"{id}_{self._taken}_{len(self._turns)}" if id in ids else id
            return {**message, "tool_calls": [{**call, "id": ids[call["id"]]} for call in calls]}
        if message.get("tool_call_id") in ids:
            return {**message, "tool_call_id": ids[message["tool_call_id"]]}
        return message

    def counted(self, tokens: int) -> None:
        """The server's count for the last view. A low one may mean that it cut the view itself."""
        self._rate = min(BYTES_PER_TOKEN, (self._held + self._tools) / max(tokens, 1))
        self.shelf.room = self._result_room()

    def shrink(self) -> bool:
        """The server found the last view too long. Returns whether there is a shorter one."""
        held = self._held
        self._tokens = min(self._tokens, int((held + self._tools) / self._rate * 3 / 4))
        self.shelf.room = self._result_room()
        self._cut((held - sum(map(size, self._head))) * 2 // 3)
        return self._held < held

    def _result_room(self) -> int:
        quarter = int(self._tokens * self._rate) // 4
        return max(LEAST_RESULT_CHARS, min(limits.TOOL_RESULT_CHARS, quarter))

    def _cut(self, room: int) -> None:
        """Keep half of the room in use. The latest turn, which is still unread, may take all."""
        sizes = [sum(map(size, turn)) for turn in self._turns]
        left, gone = sum(sizes), 0
        while gone < len(sizes) - 1 and left > room // 2:
            left, gone = left - sizes[gone], gone + 1
        if left > room and not self._shorten(self._turns[-1], room):
            gone += 1
        dropped = [message for turn in self._turns[:gone] for message in turn]
        del self._turns[:gone]
        if dropped:
            texts = self.shelf.texts
            texts[EARLIER] = texts.get(EARLIER, "") + "".join(map(_transcribe, dropped))
        asked = [it for it in dropped if it.get("role") == "user" and it["content"] != GO_ON]
        self._asked = asked[-1:] or self._asked
        self._held = sum(map(size, self.view()))

    def _shorten(self, turn: list[Json], room: int) -> bool:
        """Put handles in the place of its results, if that makes it fit."""
        each = room // len(turn)
        while True:
            short = [
                {**it, "content": self.shelf.fit(it["content"], max(each, NOTE_CHARS))}
                if it.get("role") == "tool" and isinstance(it["content"], str)
                else it
                for it in turn
            ]
            if sum(map(size, short)) <= room:
                turn[:] = short
                return True
            if each <= NOTE_CHARS:
                return False
            each //= 2


def _transcribe(message: Json) -> str:
    said = message.get("content") or ""
    if not isinstance(said, str):
        said = "\n".join(part.get("text", f"({part.get('type')})") for part in said)
    calls = (call["function"] for call in message.get("tool_calls") or ())
    lines = [f"[{message.get('role')}]", said, *(f"{c['name']}({c['arguments']})" for c in calls)]
    return whole("\n".join(filter(None, lines)) + "\n")
