"""A completions server around a tiny model, on the loopback address."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from tests.support.engines import MAX_TOKEN_IDS
from tests.support.vllm_cases import logprobs_after

REFERENCE_REQUESTS = 8
"""Each command first sends so many, to tell which model stands behind the name."""


class ModelServer:
    """From a request's number, `fault` gives what goes wrong with it, if anything.

    That is a status, "no echo", "short", "long", "restart", or a body to send with status 200.

    With a `BlockCache` it is vLLM 0.32. Without one it is older, and ignores `logprob_token_ids`:
    such a request is then counted in `ignored`, and not in `requests`.
    """

    def __init__(self, model, cache=None):
        self.model, self.cache, self.port = model, cache, 0
        self.has_metrics, self.repetition_penalty = cache is not None, 1.0
        self.ignored, self.pages = 0, []
        self.fault = lambda number: None
        self.requests = self.waiting = self.max_waiting = 0
        self.payloads, self.headers = [], {}
        self.lock, self.model_lock = threading.Lock(), threading.Lock()
        self.start()

    def start(self):
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.owner, self.port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    @torch.no_grad()
    def echo(self, ids):
        """As vLLM does: nothing for the first token, and one generated token at the end."""
        with self.model_lock:
            logs = logprobs_after(self.model, ids)
            if self.cache:
                self.cache.run(ids, readable=0)
        values = logs[range(len(ids)), [*ids[1:], int(logs[-1].argmax())]].tolist()
        return [None, *values], [None, *({"best": best} for best in logs.amax(-1).tolist())]

    def next_token(self, ids, request):
        """The generated token's log-probability, and those of the candidates or the likeliest."""
        with self.model_lock:
            logs = logprobs_after(self.model, ids)[-1]
            if self.cache:
                self.cache.run(ids)
        penalised = logs.clone()
        penalised[ids] *= request.get("repetition_penalty", self.repetition_penalty)
        others = request["logprob_token_ids"] if self.cache else [int(logs.argmax())]
        name = "token_id:{}" if request.get("return_tokens_as_token_ids") else "text {}"
        top = {name.format(id): float(logs[id]) for id in [int(penalised.argmax()), *others]}
        return {"token_logprobs": [next(iter(top.values()))], "top_logprobs": [top]}


class ChatServer(ModelServer):
    """A paid API that writes `answer(prompt)`, and counts what it bills. A token is three bytes.

    `fault` may give a status, which is not billed, or "empty", a reply with no text, which is.
    """

    def __init__(self, answer):
        self.answer, self.message = answer, "Slow down"
        self.states_usage, self.hidden_tokens = True, 0
        self.billed = self.input_tokens = self.output_tokens = 0
        super().__init__(None)

    @property
    def tokens(self):
        return self.input_tokens + self.output_tokens

    def start(self):
        super().start()
        self._http.RequestHandlerClass = _ChatHandler


class _Http(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner = self.server.owner
        owner.pages.append(self.path)
        if not (owner.has_metrics and self.path.partition("?")[0].endswith("/metrics")):
            return self._reply(404, {"detail": "Not Found"})
        labels = (
            f'_block_size_resolved="True",block_size="{owner.cache.block_size}",'
            f'enable_prefix_caching="{owner.cache.is_on}",mamba_block_size="None"'
        )
        page = f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{labels}}} 1.0\n"
        return self._reply(200, page.encode())

    def do_POST(self):
        owner = self.server.owner
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "logprob_token_ids" in request and not owner.cache:
            owner.ignored += 1
            return self._answer(owner, request, fault=None)
        with owner.lock:
            owner.requests += 1
            owner.payloads.append(request)
            owner.waiting += 1
            owner.max_waiting = max(owner.max_waiting, owner.waiting)
            fault = owner.fault(owner.requests)
        try:
            self._answer(owner, request, fault)
        finally:
            with owner.lock:
                owner.waiting -= 1

    def _answer(self, owner, request, fault):
        if fault == "restart":
            owner.stop()
            time.sleep(0.5)
            return owner.start()
        if isinstance(fault, int):
            return self._reply(fault, {"error": owner.message})
        if isinstance(fault, dict | list | bytes):
            return self._reply(200, fault)
        if "messages" in request:
            message = {"content": "It is " + ("calm", "rough")[len(str(request["messages"])) % 2]}
            return self._reply(200, {"choices": [{"index": 0, "message": message}]})
        prompts = (
            request["prompt"] if isinstance(request["prompt"][0], list) else [request["prompt"]]
        )
        if candidates := request.get("logprob_token_ids"):
            if owner.cache and len(candidates) > MAX_TOKEN_IDS:
                return self._reply(400, {"error": {"message": "greater than max allowed: 128"}})
            answers = enumerate(owner.next_token(ids, request) for ids in prompts)
            return self._reply(200, {"choices": [{"index": i, "logprobs": a} for i, a in answers]})
        if not request.get("echo"):
            texts = [" It is " + ("calm", "rough")[sum(ids) % 2] for ids in prompts]
            choices = [{"index": index, "text": text} for index, text in enumerate(texts)]
            return self._reply(200, {"choices": choices})
        if fault == "long":
            prompts = [[0, *ids] for ids in prompts]
        kept = {"no echo": slice(-1, None), "short": slice(-1)}.get(fault, slice(None))
        choices = [
            {
                "index": index,
                "logprobs": {"token_logprobs": values[kept], "top_logprobs": tops[kept]},
            }
            for index, (values, tops) in enumerate(map(owner.echo, prompts))
        ]
        return self._reply(200, {"choices": choices})

    def _reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        for name, value in self.server.owner.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *args):
        pass


class _ChatHandler(_Handler):
    def _answer(self, owner, request, fault):
        if isinstance(fault, int):
            return self._reply(fault, {"error": owner.message})
        if "messages" in request:
            prompts = ["\n".join(message["content"] for message in request["messages"])]
        else:
            prompts = (
                [request["prompt"]] if isinstance(request["prompt"], str) else request["prompt"]
            )
        texts = [None if fault == "empty" else owner.answer(prompt) for prompt in prompts]
        read = sum(len(prompt.encode()) // 3 + owner.hidden_tokens for prompt in prompts)
        written = sum(min(len(text or "") // 3, request["max_tokens"]) for text in texts)
        with owner.lock:
            owner.billed += 1
            owner.input_tokens += read
            owner.output_tokens += written
        choices = [
            {"index": index, "text": text, "message": {"content": text}}
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": read, "completion_tokens": written}
        return self._reply(
            200, {"choices": choices, "usage": usage if owner.states_usage else None}
        )
