"""The prediction and mask files of the official evaluator (UHR-Bench v4.1)."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from map_agent.imagery.geometry import Size
from map_agent.questions.dataset import Question
from map_agent.questions.protocols import Frame
from map_agent.uhr_micro.sam import OFFICIAL_SAM
from oddgrid.evaluation.runner import NO_PREDICTION
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json

REGISTRY_IDS = {"qwen3-vl-8b-instruct": "qwen3_vl_8b", "internvl3_5-8b": "internvl3_5_8b"}

_DIGESTS = {
    "phase0_contract_sha256": "99c6e7790d66b9713d70754c3484d000b46a168f00e45b60beab400414c97f3e",
    "benchmark_manifest_sha256": "9006ce485f28aac27e31f5d0694aaa2521e87c67d15206504b38ac8b04904ed5",
}
_SAM_DIGEST = "72898c8c2a08d53fd74023112c6443aae1f103288c735f633807cc9a84a9e015"
_AFFINE = ("scale_x", "scale_y", "offset_x", "offset_y")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _size(size: Any) -> Json | None:
    return {"width_px": size[0], "height_px": size[1]} if size else None


def read_frame(place: str, record: Json, question: Question, size: Size) -> Frame:
    """The coordinate protocol that an official row declares. The row must agree with the manifest."""
    for key, expected in (("task_key", question.task), ("source_image_size", _size(size))):
        require(
            record.get(key, expected) == expected, f"{place}: {key} is {record.get(key)}, but the data has {expected}."
        )
    try:
        diagnostics, shown = record.get("diagnostics") or {}, record.get("model_input_size")
        protocol, affine = record["requested_coordinate_protocol"], diagnostics.get("source_from_model_input")
        return Frame(
            size,
            str(diagnostics.get("explicit_coordinate_protocol") if protocol == "explicit_prompt_frozen" else protocol),
            (int(shown["width_px"]), int(shown["height_px"])) if shown else None,
            tuple(float(affine[key]) for key in _AFFINE) if affine else None,  # type: ignore[arg-type]
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{place}: model_input_size or diagnostics is malformed ({error!r}).") from error


def prediction_row(
    question: Question, row: Json, frame: Frame, run_id: str, model: Mapping[str, Any], registry_id: str
) -> Json:
    reply, trace = row["response"], row.get("trace", [])
    prompt = trace[-1]["prompt"] if trace else ""
    status = "success" if reply and reply.strip() else "empty_response"
    if reply is None:
        status = "not_attempted" if row.get("error") == NO_PREDICTION else "runtime_or_api_error"
    return {
        "schema_version": "uhr-bench-v4-prediction-1",
        "run_id": run_id,
        "qa_relpath": question.id,
        "task_key": question.task,
        "model_registry_id": registry_id,
        "requested_coordinate_protocol": frame.protocol,
        **_DIGESTS,
        "source_image_size": _size(frame.size),
        "transmitted_image_size": _size(trace[-1]["views"][0]["canvas"] if trace and trace[-1]["views"] else None),
        "model_input_size": _size(frame.input_size),
        "runtime_status": status,
        "attempt": 1,
        "raw_response": reply,
        "final_response": reply.strip() if status == "success" else None,
        "diagnostics": {"source_from_model_input": dict(zip(_AFFINE, frame.affine, strict=True))}
        if frame.affine
        else {},
        "prompt_id": f"oddgrid-{trace[-1]['purpose']}" if trace else "unknown",
        "prompt_sha256": _sha256(prompt if isinstance(prompt, str) else json.dumps(prompt)),
        "generation_config": {"temperature": 0, "max_tokens": model.get("max_tokens") or trace[-1]["max_tokens"]}
        if trace
        else {},
        "resolved_model_id": model.get("name"),
        "api_mode": "chat_completions" if "base_url" in model else "local",
        "logical_vlm_calls": len(trace),
        "tool_calls": sum(view["kind"] == "zoom" for view in trace[-1]["views"]) if trace else 0,
        "trajectory": [],
        **dict.fromkeys(("requested_model_id", "endpoint_id", "request_id")),
    }


def mask_row(question: Question, row: Json, run_id: str, segmenter: str) -> Json:
    box = row["parsed"][0] if "mask_rle" in row else None
    return {
        "schema_version": "uhr-bench-v4-sam2-mask-1",
        "run_id": run_id,
        "qa_relpath": question.id,
        "task_key": question.task,
        **_DIGESTS,
        "image_sha256": question.image_sha256,
        "sam2_contract_sha256": _SAM_DIGEST if segmenter == OFFICIAL_SAM else None,
        "bbox_sha256": _sha256(json.dumps(box, separators=(",", ":"))),
        "status": "success" if box else "sam2_error" if "SAM 2" in row.get("error", "") else "bbox_invalid",
        "pred_mask_rle": row.get("mask_rle"),
        "mask_size_hw": row["size"][::-1],
        "diagnostics": {"model": segmenter},
    }
