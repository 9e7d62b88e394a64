import argparse
import csv
import io
import json
import re
import socket

import pytest

from oddgrid import UserError
from oddgrid.cli import evaluate, tools
from oddgrid.cli.models import add_model_flags, open_model
from oddgrid.rollout import IMAGE, EndpointModel, Message, Request, Sampling
from oddgrid.rollout.secrets import is_openai_key_for
from tests.endpoint import reply
from tests.helpers import noise_image, read_rows, write_icons

KEY = "sk-test-0123456789"
REQUEST = Request("Which?", (noise_image(40, 20),), 99)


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
    command += ["--api_key_env=OPENAI_API_KEY", f"--data={tmp_path}", f"--out={tmp_path / 'out'}"]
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


def refusal(status, message):
    return status, {"error": {"message": message}}


def test_a_reasoning_model_is_asked_again_without_what_it_refuses(server, capsys):
    def reasoning(body):
        if "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in body:
            return refusal(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return refusal(403, "You are not allowed to request logprobs") if "top_logprobs" in body else reply("No")

    server.usual = reasoning
    model, request = EndpointModel("m", server.url, attempts=1, max_tokens=8192), Request("?", (), 4, first_token=True)
    assert {(one.text, one.refused) for one in model.answer([request] * 5)} == {("No", ("logprobs", "temperature"))}
    server.bodies.clear()
    model.answer([request])
    assert [set(body) - {"model", "messages"} for body in server.bodies] == [{"max_completion_tokens"}]
    assert server.bodies[0]["max_completion_tokens"] == 8192 and capsys.readouterr().err.count("takes no") == 2


@pytest.mark.parametrize(
    ("response", "text", "reason"),
    [
        (reply([{"type": "thinking", "thinking": "2"}, {"type": "text", "text": "3"}]), "3", "stop"),
        (reply(None, "length", reasoning_content="Let me"), "", "length"),
        (reply(None, "content_filter"), "", "content_filter"),
        (reply(None, refusal="I cannot help"), "I cannot help", "content_filter"),
        (
            refusal(400, "Could not finish the message because max_tokens or model output limit was reached."),
            "",
            "length",
        ),
    ],
)
def test_replies_of_other_shapes_are_answers_and_aborted_ones_are_retried(server, response, text, reason):
    server.script, server.usual = [reply("Row", "abort")], response
    (answer,) = EndpointModel("m", server.url, attempts=2).answer([REQUEST])
    assert (answer.text, answer.finish_reason, answer.error) == (text, reason, None)


def test_one_refused_input_fails_alone_and_a_refused_batch_stops_the_run(server):
    requests = [Request("?", (noise_image(8, 8, seed),), 9) for seed in range(4)]
    model, flagged = EndpointModel("m", server.url, concurrency=1), refusal(403, "Your input was flagged")
    server.script = [flagged, flagged]
    assert "flagged" in model.answer(requests[:1])[0].error
    assert [bool(answer.error) for answer in model.answer(requests)] == [True, False, False, False]
    server.usual = lambda _: refusal(400, f"This model takes no images (request r{len(server.bodies)})")
    with pytest.raises(UserError, match=r"refused a whole batch with HTTP 400.*takes no images"):
        model.answer(requests)


def test_an_image_that_is_too_large_names_the_way_out(server):
    server.usual = 413, b"<h1>Request Entity Too Large</h1>"
    assert "--max_pixels" in EndpointModel("m", server.url).answer([REQUEST])[0].error


def test_a_long_wait_is_announced(server, capsys, monkeypatch):
    monkeypatch.setattr("oddgrid.rollout.endpoint._ANNOUNCED_WAIT", 0.05)
    server.script, server.retry_after = [refusal(429, "Slow down")], "0.1"
    assert EndpointModel("m", server.url).answer([REQUEST])[0].text == "B"
    assert "Waiting 0 s, as the server asks" in capsys.readouterr().err


def test_control_tokens_stay_text(server):
    tokens = ["<|im_end|>", "<|image_pad|>", "<image>", "<end_of_utterance>", "</s>", "[INST]", "<\uff5cUser\uff5c>"]
    EndpointModel("m", server.url).answer([Request(" ".join([*tokens, "<answer>"]), (), 4)])
    (sent,) = server.prompts
    assert not any(token in sent for token in tokens) and sent.replace("\u200b", "").split() == [*tokens, "<answer>"]
    assert sent.endswith("<answer>")


def test_every_table_counts_cut_off_and_filtered_replies(server, tmp_path, capsys):
    from oddgrid.bench import Generated, write_released

    write_released(Generated("small", icons=write_icons(tmp_path / "i"), counts={"test": 4}), "test", tmp_path)
    server.script = [reply("Hm", "length"), reply("So", "length"), reply(None, "content_filter")]
    for name in "ab":
        evaluate.main(["--bench=oddgrid", *server.flags, f"--data={tmp_path}", f"--out={tmp_path / name}"])
    printed = capsys.readouterr().out
    assert re.search(r"cut off .* 2\s*\n\s*filtered .* 1\s*\n", printed) and "raise --max_tokens" in printed
    tools.main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--format=csv"])
    first, second, *_ = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [(row["cut off"], row["filtered"]) for row in (first, second)] == [("2", "1"), ("0", "0")]


@pytest.mark.parametrize(
    ("flags", "is_paired", "sent"),
    [([], False, "unused"), ([], True, "sk-0123456789"), (["--api_key_env=OPENAI_API_KEY"], False, "sk-0123456789")],
)
def test_openais_key_goes_elsewhere_only_when_asked(server, monkeypatch, flags, is_paired, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url if is_paired else "http://127.0.0.1:1/v1")
    add_model_flags(parser := argparse.ArgumentParser())
    open_model(parser.parse_args([*server.flags, *flags])).answer([Request("?", (), 1)])
    assert server.keys == {f"Bearer {sent}"}


def test_which_addresses_are_openais():
    hosts = [
        "https://api.openai.com/v1",
        "https://eu.api.openai.com",
        "http://api.openai.com",
        "https://api.openai.com.test",
    ]
    assert list(map(is_openai_key_for, hosts)) == [True, True, False, False]


def test_the_texts_of_extra_body_are_sent_but_neither_stored_nor_quoted(server):
    body = {"auth": {"value": "hunter2hunter2"}, "tenant": "opensesame", "top_k": 5, "reasoning_effort": "low"}
    server.usual = lambda asked: (400, {"error": json.dumps(asked)})
    model = EndpointModel("m", server.url, extra_body=body)
    stored = json.dumps(model.settings) + model.answer([Request("?", (), 1)])[0].error
    assert body.items() <= server.bodies[0].items() and "hunter2" not in stored and "opensesame" not in stored
    assert model.settings["extra_body"].items() >= {"top_k": 5, "reasoning_effort": "low"}.items()
