"""Detection of progress, as opposed to repetition, in a turn's output."""

from collections import OrderedDict

from watchbill.backends.protocol import Text, ToolFinished, ToolStarted

_MAX_SEEN_HASHES = 4096


class ProgressDetector:
    def __init__(self) -> None:
        self._seen_hashes: OrderedDict[int, None] = OrderedDict()
        self._pending_calls: dict[str, int] = {}
        self._is_looping = False

    @property
    def is_in_tool_call(self) -> bool:
        """Whether a tool call is pending, unless the turn is looping: a repeated call is nearly always
        pending.
        """
        return bool(self._pending_calls) and not self._is_looping

    def record_signal(self, signal: Text | ToolStarted | ToolFinished) -> bool:
        """Record `signal`, and return whether it is progress: content that has not been seen recently."""
        match signal:
            case Text(content):
                is_new = self._record_content(content.strip())
            case ToolStarted(call_id, call):
                self._pending_calls[call_id] = hash(call)
                is_new = self._record_content(call)
            case ToolFinished(call_id, result):
                is_new = self._record_content((self._pending_calls.pop(call_id, None), result))
                self._is_looping = True
        self._is_looping &= not is_new
        return is_new

    def _record_content(self, content: object) -> bool:
        """Add `content` to the LRU set of hashes, and return whether it was absent."""
        key = hash((type(content), content))
        if key in self._seen_hashes:
            self._seen_hashes.move_to_end(key)
            return False
        self._seen_hashes[key] = None
        if len(self._seen_hashes) > _MAX_SEEN_HASHES:
            self._seen_hashes.popitem(last=False)
        return True
