"""Times sampling long replies to real images, beside an earlier commit, transformers and llama.cpp.

    python benchmarks/long_replies.py --out=long_replies.json

SmolVLM-256M-Instruct, in float32 and without image splitting, samples 4 replies of up to 256 tokens at a temperature
of 1 for each of 32 images. Replies end where the model ends them. Each side runs in a process of its own, and is timed
from images and text to text, after loading. Ours compile in that time, with no cache. A speed-up is of tokens per
second, since other programs draw other replies. llama.cpp is left out
unless `llama-server` is on PATH. Run it in a clone, and run nothing else meanwhile.
"""

import argparse
import base64
import io
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image
from workload import SMOLVLM, add_photo_flag, checkout, compile_times, photos

from oddgrid.distributed import process
from oddgrid.io.threads import cores, in_groups

Json = dict[str, Any]
Asked = Sequence[tuple[str, Image.Image]]


def _jax(asked: Asked, flags: argparse.Namespace) -> Json:
    """It uses only what every release has."""
    from oddgrid.rollout import JaxModel, Request, Sampling
    from oddgrid.vlm import ImageOptions, open_pretrained

    model, compiling = (
        JaxModel.load(open_pretrained(SMOLVLM, ImageOptions(split_images=False)), SMOLVLM),
        compile_times(),
    )
    requests = [
        Request(text, (image,), flags.tokens, sampling=Sampling(seed=number * flags.replies + reply))
        for number, (text, image) in enumerate(asked)
        for reply in range(flags.replies)
    ]
    began = time.perf_counter()
    replies = model.answer(requests)
    return {
        "seconds": time.perf_counter() - began,
        "compile_seconds": sum(compiling),
        "lengths": [reply.reply_tokens for reply in replies],
        "replies": [reply.text for reply in replies],
        **({"occupancy": model.engine.usage.occupancy} if hasattr(model, "engine") else {}),
    }


def _transformers(asked: Asked, flags: argparse.Namespace) -> Json:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": flags.replies}
    stop, lengths, began = model.generation_config.eos_token_id, [], time.perf_counter()
    torch.manual_seed(0)
    for batch in in_groups(asked, flags.batch):
        turns = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text, _ in batch
        ]
        texts = processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = processor(text=texts, images=[[image] for _, image in batch], padding=True, return_tensors="pt")
        replies = model.generate(**inputs, max_new_tokens=flags.tokens, **options)[:, inputs["input_ids"].shape[1] :]
        processor.batch_decode(replies, skip_special_tokens=True)
        lengths += [row.index(stop) + 1 if stop in row else len(row) for row in replies.tolist()]
    return {"seconds": time.perf_counter() - began, "lengths": lengths, "version": transformers.__version__}


def _llama_cpp(asked: Asked, flags: argparse.Namespace) -> Json:
    """Its server, with 64 slots as we have rows. It is sent images of one tile, so that it does not split them."""
    import openai
    from as_gguf import write_gguf

    from oddgrid.vlm import open_pretrained

    model, projector = flags.out.with_name("model.gguf"), flags.out.with_name("projector.gguf")
    write_gguf(open_pretrained(SMOLVLM), model, projector)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    files = ["--model", model, "--mmproj", projector]
    sizes = ["--parallel", 64, "--ctx-size", 64 * (flags.tokens + 256), "--threads", cores()]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=10, timeout=3600)

    def answer(question: tuple[str, Image.Image]) -> Any:
        question[1].resize((512, 512), Image.Resampling.LANCZOS).save(png := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        parts: Any = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question[0]}]
        whole = {"temperature": 1, "top_p": 1, "extra_body": {"top_k": 0, "min_p": 0}, "logprobs": True}
        chat: Any = {"model": "", "messages": [{"role": "user", "content": parts}], **whole}
        return client.chat.completions.create(**chat, n=flags.replies, max_tokens=flags.tokens)

    command = ["llama-server", "--host", "127.0.0.1", "--port", port, *files, *sizes]
    with subprocess.Popen(list(map(str, command))) as server, ThreadPoolExecutor(len(asked)) as pool:
        try:
            client.models.list()  # It is retried until the server has loaded the model.
            began = time.perf_counter()
            answers = list(pool.map(answer, asked))
        finally:
            server.terminate()
        seconds = time.perf_counter() - began
    lengths = [len(choice.logprobs.content) for one in answers for choice in one.choices]
    first = {"prompt_tokens": answers[0].usage.prompt_tokens, "reply": answers[0].choices[0].message.content}
    return {"seconds": seconds, "lengths": lengths, "first": first}


_SIDES = {"oddgrid": _jax, "released": _jax, "transformers": _transformers, "llama_cpp": _llama_cpp}


def _in_own_process(side: str, code: Path) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        out, cold = Path(folder, "side.json"), {"PYTHONPATH": str(code), "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, *sys.argv, f"--side={side}", f"--out={out}"]
        subprocess.run(command, env=os.environ | cold, stdout=sys.stderr, check=True)
        figures = json.loads(out.read_text())
    lengths = figures.pop("lengths")
    spread = dict(zip(("lower_quartile", "median", "upper_quartile"), statistics.quantiles(lengths), strict=True))
    figures |= {"tokens": sum(lengths), "tokens_per_second": sum(lengths) / figures["seconds"], "reply_tokens": spread}
    print(side, {key: value for key, value in figures.items() if key != "replies"}, file=sys.stderr)
    return figures


def _compare(flags: argparse.Namespace) -> Json:
    here = Path(__file__).resolve().parents[1]
    with checkout(flags.baseline) as released:
        wanted = [side for side in _SIDES if side != "llama_cpp" or shutil.which("llama-server")]
        sides = {side: _in_own_process(side, released if side == "released" else here) for side in wanted}
    ours, pairs = sides["oddgrid"], zip(sides["oddgrid"].pop("replies"), sides["released"].pop("replies"), strict=True)
    return {
        **{f"speedup_{side}": ours["tokens_per_second"] / sides[side]["tokens_per_second"] for side in wanted[1:]},
        "occupancy": ours.pop("occupancy"),
        "same_replies_as_released": sum(new == old for new, old in pairs),
        "baseline": flags.baseline,
        **sides,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE")
    add_photo_flag(parser)
    add("--count", type=int, default=32, help="images")
    add("--replies", type=int, default=4, help="to each")
    add("--tokens", type=int, default=256, help="at most, in a reply")
    add("--batch", type=int, default=8, help="images that transformers takes at a time")
    add("--baseline", default="506f723", metavar="COMMIT")
    add("--side", choices=_SIDES, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    process.configure()  # Its allocator serves every side that runs in Python.
    figures = _SIDES[flags.side](photos(flags.images, flags.count), flags) if flags.side else _compare(flags)
    if flags.out:
        flags.out.write_text(json.dumps(figures, indent=1) + "\n")
    if not flags.side:
        print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
