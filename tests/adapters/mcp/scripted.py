"""A stdio server that speaks raw JSON-RPC, and misbehaves on request.

`scripted.py FOLDER` notes what it hears in FOLDER/heard, and also lists FOLDER/tools.json.
"""

import json
import os
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])
OWN = "echo slow grow big die flood garbage huge chatter sample inquire broken env mumble later"
parked = {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def tools():
    extra = json.loads((FOLDER / "tools.json").read_text())
    return [{"name": name, "inputSchema": {"type": "object"}} for name in OWN.split()] + extra


def call(id, name, args, params):
    match name:
        case "slow":
            parked["slow"] = id
        case "grow":
            (FOLDER / "tools.json").write_text(json.dumps(args["tools"]))
            token = params["_meta"]["progressToken"]
            send(method="notifications/progress", params={"progressToken": token, "progress": 1})
            send(method="notifications/tools/list_changed")
            parked["slow"] = id
        case "big":
            value = args["unit"] * args["times"]
            structured = {"content": [], "structuredContent": {"rows": [value]}}
            return structured if args.get("structured") else text(value)
        case "die":
            os._exit(1)
        case "flood":
            while True:
                send(
                    method="notifications/message",
                    params={"level": "info", "data": "x" * args.get("size", 1)},
                )
        case "garbage":
            print('{"jsonrpc": "2.0", "id": 1, "result": ', flush=True)
        case "huge":
            return text("x" * 33 * 2**20)
        case "chatter":
            print('Listening...\n\n{"level": "info"}', flush=True)
            return text("half \ud83d")
        case "sample":
            parked["s1"] = id
            send(id="s1", method=args["method"], params={"maxTokens": 5})
        case "inquire" if "inputResponses" not in params:
            asked = {"q": {"method": args["method"], "params": {"maxTokens": 5}}}
            return {"resultType": "input_required", "inputRequests": asked}
        case "broken":
            send(id=id, error={"code": 7, "message": "no", "data": [1], "x-odd": 1})
        case "mumble":
            print("Traceback (most recent call last):", flush=True)
        case "later":
            id = args["id"]
            parked[id] = args["result"]
            task = {"taskId": id, "status": "working"}
            return {"task": task} if "task" in params else {**task, "resultType": "task"}
        case "env":
            return text(os.environ.get(args["name"], "unset"))
        case _:
            if "slow" in parked and args.get("release"):
                send(id=parked.pop("slow"), result=text("released"))
            return {**text(json.dumps(args)), "x-params": params}


def answer(id, method, params):
    match method:
        case "initialize":
            about = {"name": "scripted", "version": "1"}
            return {**params, "capabilities": {"tools": {}, "prompts": {}}, "serverInfo": about}
        case "tools/list":
            rest = {"tools": tools()[3:]}
            return rest if "cursor" in params else {"tools": tools()[:3], "nextCursor": "3"}
        case "tools/call":
            return call(id, params["name"], params.get("arguments", {}), params)
        case "tasks/result":
            return parked.get(params["taskId"], text("another client's"))
        case "tasks/cancel":
            return {**params, "status": "cancelled"}
        case "tasks/get":
            task = {**params, "status": "completed", "result": parked[params["taskId"]]}
            send(method="notifications/tasks", params=task)
            return task
        case "resources/list":
            return {"resources": [{"uri": f"{FOLDER.name}://notes", "name": "notes"}]}
        case "prompts/list":
            return {"prompts": [{"name": "greet"}]}
        case "resources/read" | "prompts/get" | "x/mirror" | "ping":
            return {"server": FOLDER.name, **params}
    send(id=id, error={"code": -32601, "message": "Method not found"})


for line in sys.stdin:
    with (FOLDER / "heard").open("a") as heard:
        heard.write(line)
    message = json.loads(line)
    if "method" not in message:
        send(id=parked.pop(message["id"]), result=text(json.dumps(message)))
    elif "id" in message:
        result = answer(message["id"], message["method"], message.get("params", {}))
        if result is not None:
            send(id=message["id"], result=result, **{"x-envelope": 1})
