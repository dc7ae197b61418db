"""A stand-in for vLLM that streams a chunk a token to hundreds of requests. Run as a script, it prints its port."""

import asyncio
import json
import re

import uvloop


def chunk(event):
    data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


ENVELOPE = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 0, "model": "scripted"}
TOKEN = chunk(ENVELOPE | {"choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}]})


async def answer(reader, writer):
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: (\d+)", head)
            body = await reader.readexactly(int(length[1])) if length else b""
            if not head.startswith(b"POST /v1/completions"):
                writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                continue
            request = json.loads(body)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for _ in range(request["max_tokens"]):
                await asyncio.sleep(0.002)
                writer.write(TOKEN)
            usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": request["max_tokens"]}
            writer.write(chunk(ENVELOPE | {"choices": [], "usage": usage}) + chunk("[DONE]") + b"0\r\n\r\n")
            if b"connection: close" in head.lower():
                writer.close()
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
