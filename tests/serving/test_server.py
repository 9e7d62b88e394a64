import base64
import contextlib
import dataclasses
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from map_agent.serving import Limits, Server
from map_agent.uhr_micro.agents import Agent
from oddgrid import UserError
from oddgrid.cli import evaluate
from oddgrid.io.image_file import ImageFile
from oddgrid.io.images import encode_png
from oddgrid.rollout import EndpointModel, JaxModel, Reply, one_question
from oddgrid.rollout.driver import driving
from oddgrid.vlm.tool_calls import tool_call
from tests.helpers import parquet, read_rows
from tests.uhr_micro.sighted import Sighted, blobs, paint

PNG = encode_png(paint((4000, 3000), [("green", (700, 2100, 718, 2120))]))
QUESTION = "What is the object at [700, 2100, 718, 2120]?\nA. red\nB. green"


@contextlib.contextmanager
def serving(agent="map", key=None, model=None, **limits):
    with Server(model or Sighted(), Agent(agent), port=0, key=key, limits=Limits(**limits)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield openai.OpenAI(base_url=server.url, api_key="secret", max_retries=0)
        server.shutdown()


def ask(client, text=QUESTION, url=f"data:image/png;base64,{base64.b64encode(PNG).decode()}", **options):  # noqa: B008
    parts = [{"type": "image_url", "image_url": {"url": url}}] * bool(url) + [{"type": "text", "text": text}]
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": parts}], **options)


def test_the_content_is_the_bare_answer_and_max_tokens_limits_only_that():
    with serving(key="secret") as client, ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda _: ask(client, max_tokens=1).choices[0].message.content, range(3))
        assert list(answers) == ["B"] * 3 and client.models.list().data[0].id == "sighted"
        (chunk,) = ask(client, "Locate the green square.", stream=True)
        assert json.loads(chunk.choices[0].delta.content) == pytest.approx([700, 2100, 718, 2120], abs=1)
        assert ask(client, "Locate the blue square.").choices[0].message.content.startswith("Unanswered. The")


def test_the_zoom_agent_is_served(monkeypatch):
    def zoom_then_look(self, requests):
        (request,) = requests
        if len(request.images) == 1:
            return [Reply(tool_call("image_zoom_in_tool", {"bbox_2d": [170, 690, 190, 720], "img_idx": 0}))]
        return [Reply(f"Answer: {'B' if next(blobs(request.images[1]))[0] == 'green' else 'A'}")]

    monkeypatch.setattr(Sighted, "answer", zoom_then_look)
    with serving("zoom") as client:
        assert ask(client).choices[0].message.content == "B"


@pytest.mark.parametrize(("agent", "score"), [("map", 1), ("direct", 0)])
def test_eval_gives_what_the_server_gives(tmp_path, monkeypatch, agent, score):
    (tmp_path / "a.parquet").write_bytes(parquet([{"question": QUESTION, "answer": "B", "image": {"bytes": PNG}}]))
    monkeypatch.setattr(evaluate, "open_model", lambda flags: Sighted())
    evaluate.main(["--bench=vqa", f"--data={tmp_path}/a.parquet", f"--agent={agent}", f"--out={tmp_path}/out"])
    (row,) = read_rows(tmp_path / "out/samples.jsonl")
    with serving(agent) as client:
        assert (ask(client).choices[0].message.content, score) == (row["response"], row["score"])


@pytest.mark.parametrize(
    ("server", "request_", "status", "message"),
    [
        ({"key": "other"}, {}, 401, "key is wrong"),
        ({}, {"url": "http://127.0.0.1/a.png"}, 400, "must be a data URL"),
        ({}, {"url": "/etc/hostname"}, 400, "must be a data URL"),
        ({}, {"url": "data:image/png;base64," + "A" * 100}, 400, "not an image"),
        ({}, {"n": 0}, 400, "n must be a number"),
        ({}, {"extra_headers": {"Host": "example.org"}}, 403, "loopback"),
        ({"body_bytes": 1000}, {}, 413, "limit is 1,000 bytes"),
        ({"pixels": 1000}, {}, 400, "1,000 pixels at most"),
        ({"queue": 0}, {}, 429, "waiting already"),
    ],
)
def test_what_it_refuses(server, request_, status, message):
    with serving(**server) as client, pytest.raises(openai.APIStatusError, match=message) as refused:
        ask(client, **request_)
    assert refused.value.status_code == status


def test_it_opens_to_others_only_with_a_key():
    with pytest.raises(UserError, match="needs a key"):
        Server(Sighted(), Agent(), "0.0.0.0")


def test_a_request_whose_client_has_left_is_cancelled_upstream(server):
    server.script = [60.0]
    with serving("direct", model=EndpointModel("m", server.url, concurrency=1), queue=1) as client:
        with pytest.raises(openai.APITimeoutError):
            ask(client, url="", timeout=0.5)
        assert ask(client.with_options(max_retries=2), url="", timeout=20).choices[0].message.content == "B"


def test_the_engine_drops_a_cancelled_episode(tiny):
    model = JaxModel.load(dataclasses.replace(tiny, config=dataclasses.replace(tiny.config, stop_tokens=())), "")
    with driving(model) as driver:
        driver.add([one_question("long", "Which?", max_tokens=2000), one_question("short", "One", max_tokens=80)])
        while not model.engine.usage.tokens:
            driver.step()
        driver.cancel({0})
        ended = []
        while not driver.is_idle:
            ended += driver.step()
    assert [outcome.id for _, outcome in ended] == ["short"] and model.engine.usage.tokens < 120


def test_a_stalled_upload_takes_no_place_and_is_ended():
    with (
        serving(queue=1, stall_seconds=1) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port)) as one,
    ):
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        one.sendall(f"{head}\r\nContent-Length: 99\r\n\r\n{{".encode())
        assert ask(client).choices[0].message.content == "B" and b" 408 " in one.recv(99)


def test_a_huge_image_is_decoded_at_the_size_that_the_model_sees(monkeypatch):
    image, seen = Image.new("1", (8000, 8000)), []
    image.paste(1, (0, 0, 4000, 8000))
    monkeypatch.setattr(Sighted, "input_pixels", lambda self, size: 100 * 100, raising=False)
    monkeypatch.setattr(Sighted, "answer", lambda self, requests: seen.append(requests[0].images[0]) or [Reply("B")])
    monkeypatch.setattr(ImageFile, "_decode", None)
    with serving("direct") as client:
        ask(client, url=f"data:image/png;base64,{base64.b64encode(encode_png(image)).decode()}")
    assert (seen[0].size, seen[0].getpixel((25, 50)), seen[0].getpixel((75, 50))) == ((100, 100), (255,) * 3, (0,) * 3)
