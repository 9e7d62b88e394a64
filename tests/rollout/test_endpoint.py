import http.server
import json
import socket
import threading
import time

import pytest

from oddgrid import UserError
from oddgrid.cli import evaluate
from oddgrid.evaluation import EndpointModel, Request
from oddgrid.rollout import IMAGE, Message, Sampling
from tests.helpers import noise_image, read_rows, write_icons

KEY = "sk-test-0123456789"
REQUEST = Request("Which?", (noise_image(40, 20),), 99)


def reply(text):
    return 200, {"choices": [{"message": {"content": text}}], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}


@pytest.fixture
def server():
    """Answers from `script` in turn, and then with `usual`. A number in place of a response is a delay."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.keys.add(self.headers["Authorization"])
            response = server.script.pop(0) if server.script else server.usual
            if isinstance(response, float):
                server.waiting.append(self)
                server.most = max(server.most, len(server.waiting))
                time.sleep(response)
                server.waiting.remove(self)
                response = reply("late")
            status, body = response
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.01")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.script, server.usual, server.bodies, server.keys, server.waiting, server.most = (
        [],
        reply("B"),
        [],
        set(),
        [],
        0,
    )
    server.handle_error = lambda *_: None  # A client that timed out has gone.
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_chat_is_sampled_and_its_reply_says_why_it_stopped(server):
    logprobs = {"content": [{"token": "B", "logprob": -0.5}, {"token": ".", "logprob": -1.5}]}
    server.usual = 200, {"choices": [{"message": {"content": "B."}, "finish_reason": "length", "logprobs": logprobs}]}
    chat = Message("system", "Be brief."), Message("user", ("Is ", IMAGE, " it?")), Message("assistant", "No.")
    request = Request(
        (*chat, Message("user", (IMAGE,))), (noise_image(4, 4), noise_image(8, 8)), 2, False, Sampling(0.7, 3)
    )
    (answer,) = EndpointModel("m", server.url).answer([request])
    assert (answer.finish_reason, answer.logp) == ("length", (-0.5, -1.5))
    system, first, assistant, second = server.bodies[0]["messages"]
    assert (system, assistant) == ({"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "No."})
    assert [part["type"] for part in first["content"]] == ["text", "image_url", "text"]
    assert len(first["content"][1]["image_url"]["url"]) < len(second["content"][0]["image_url"]["url"])
    assert (server.bodies[0]["temperature"], server.bodies[0]["seed"]) == (0.7, 3)


def test_429_and_500_are_retried(server):
    server.script = [(429, {}), (500, {})]
    model = EndpointModel("m", server.url, KEY, max_tokens=7, extra_body={"temperature": None, "seed": 1})
    (answer,) = model.answer([REQUEST])
    assert (answer.text, answer.error, answer.prompt_tokens, len(server.bodies)) == ("B", None, 5, 3)
    body = server.bodies[0]
    assert (body["max_tokens"], body["seed"], server.keys) == (7, 1, {f"Bearer {KEY}"}) and "temperature" not in body
    assert body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


@pytest.mark.parametrize(
    ("response", "error"),
    [
        ((500, {}), "HTTP 500"),
        ((429, {}), "HTTP 429"),
        (1.0, "timed out"),
        (reply(None), "no reply"),
        ((200, {"choices": []}), "no reply"),
        ((200, b""), "no reply"),
        ((200, b"<html>"), "no reply"),
    ],
)
def test_a_call_that_keeps_failing_is_recorded(server, response, error):
    server.usual = response
    (answer,) = EndpointModel("m", server.url, attempts=2, timeout=0.4).answer([REQUEST])
    assert error in answer.error


def test_blank_text_is_an_answer_and_not_a_failure(server):
    server.usual = reply("")
    assert EndpointModel("m", server.url).answer([REQUEST])[0].error is None


def test_concurrency_is_bounded(server):
    server.usual = 0.2
    assert len(EndpointModel("m", server.url, concurrency=3).answer([REQUEST] * 9)) == 9
    assert 2 <= server.most <= 3


def test_a_wrong_key_stops_the_run_without_being_shown(server):
    server.usual = 401, {"error": f"Incorrect API key: {KEY}"}
    with pytest.raises(UserError, match=r"HTTP 401.*\[key\]"):
        EndpointModel("m", server.url, KEY).answer([REQUEST])


def test_a_dead_server_stops_the_run_soon():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        model = EndpointModel("m", f"http://127.0.0.1:{closed.getsockname()[1]}", attempts=1)
        assert all("no connection" in model.answer([REQUEST])[0].error for _ in range(2))
        with pytest.raises(UserError, match="cannot be reached"):
            model.answer([REQUEST])


def test_the_command_retries_failures_next_time_and_never_writes_the_key(server, tmp_path, monkeypatch, capsys):
    from oddgrid.bench import Generated, write_released

    write_released(Generated("small", icons=write_icons(tmp_path / "i"), counts={"test": 4}), "test", tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = [(500, {"echo": KEY}), reply(KEY)]
    command = ["--bench=oddgrid", "--model=openai:m", f"--base_url={server.url}?token={KEY}x", "--attempts=1"]
    command += [f"--data={tmp_path}", f"--out={tmp_path / 'out'}"]
    evaluate.main(command)
    printed = "".join(capsys.readouterr())
    assert "1 of 4 failed" in printed
    assert KEY not in printed + "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    evaluate.main(command)
    assert len(server.bodies) == 5 and not any("error" in row for row in read_rows(tmp_path / "out/samples.jsonl"))


def test_the_first_tokens_log_probabilities_are_asked_for_and_read(server):
    status, body = reply("Yes")
    top = [{"token": "Yes", "logprob": -0.1}, {"token": " no", "logprob": -2.5}]
    body["choices"][0]["logprobs"] = {"content": [{"token": "Yes", "logprob": -0.1, "top_logprobs": top}]}
    server.script.append((status, body))
    model, request = EndpointModel("m", server.url), Request("Is it?", (), 4, first_token=True)
    assert model.answer([request])[0].first_token == {"Yes": -0.1, " no": -2.5}
    assert server.bodies[0]["top_logprobs"] == 20 and model.answer([request])[0].first_token == {}
