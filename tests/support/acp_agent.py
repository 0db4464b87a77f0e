"""A scripted ACP agent, for the parts of the protocol that the real agents in these tests do not use.

Its argument is a JSON object that maps each method to the messages to send, ending with the `result` or
`error`. It echoes every received message to stderr, one per line.
"""

import json
import sys

DEFAULT_SCRIPT = {
    "initialize": [{"result": {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}}],
    "session/new": [{"result": {"sessionId": "s"}}],
}


def read_message():
    line = sys.stdin.readline() or sys.exit()
    print(line, end="", file=sys.stderr, flush=True)
    return json.loads(line)


def serve_requests(script):
    while True:
        request = read_message()
        for message in script.get(request["method"], [{"result": {}}]):
            if "exit" in message:
                sys.exit(message["exit"])
            payload = message if "method" in message else {"id": request["id"], **message}
            print(json.dumps({"jsonrpc": "2.0", **payload}), flush=True)
            if "method" in message and "id" in message:
                read_message()


if __name__ == "__main__":
    serve_requests(DEFAULT_SCRIPT | json.loads(sys.argv[1]))
