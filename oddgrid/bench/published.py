"""The paper's accuracies on the released test set, in percent: the seven groups, then the total."""

PUBLISHED = {
    "random": (2.00, 2.00, 2.00, 2.00, 1.50, 4.00, 3.50, 2.43),
    "Qwen3-VL-2B": (23.00, 5.00, 12.50, 7.00, 19.00, 22.50, 31.00, 17.14),
    "GPT-5": (56.50, 9.50, 21.00, 5.00, 29.00, 35.50, 46.00, 28.93),
    "Gemini-2.5-Pro": (82.50, 9.50, 26.00, 6.50, 56.50, 76.00, 88.00, 49.29),
    "Qwen3-VL-32B": (85.00, 39.50, 52.50, 39.00, 76.50, 89.50, 94.50, 68.07),
    "Qwen3-VL-2B, GRPO": (*[None] * 7, 70.86),
    "Qwen3-VL-2B, GSPO": (*[None] * 7, 75.93),
    "Qwen3-VL-2B, OddGrid-GRPO": (*[None] * 7, 82.64),
    "humans": (91.33, 69.33, 82.67, 78.00, 96.00, 97.33, 97.67, 87.47),
}
