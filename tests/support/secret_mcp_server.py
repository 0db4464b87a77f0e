"""A project-defined stdio MCP server that reads a secret from its environment.

Every turn starts it, so it avoids the `mcp` package, which takes over half a second to import.
"""

import json
import os
import sys

UNLOCK_TOOL = {
    "name": "unlock",
    "description": "Say whether the server was given its key.",
    "inputSchema": {"type": "object", "properties": {}},
}


def build_response(request):
    match request["method"]:
        case "initialize":
            version, server_info = request["params"]["protocolVersion"], {"name": "locker", "version": "1"}
            return {
                "result": {
                    "protocolVersion": version,
                    "capabilities": {"tools": {}},
                    "serverInfo": server_info,
                }
            }
        case "tools/list":
            return {"result": {"tools": [UNLOCK_TOOL]}}
        case "tools/call":
            text = f"The key has {len(os.environ.get('LOCKER_KEY', ''))} letters."
            return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **build_response(request)}), flush=True)
