"""What both sides of a comparison are given."""

from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def grids(count: int) -> list[tuple[str, Image.Image]]:
    """Grids of the paper's distribution, each with its training prompt."""
    from oddgrid.bench import Generated, prompts
    from oddgrid.runtime.images import decode_image

    source = Generated(counts={"test": count})
    samples = [source.sample("test", index) for index in range(source.count("test"))]
    return [
        (prompts.question(record, prompts.template("short")), decode_image(png, record.id)) for record, png in samples
    ]
