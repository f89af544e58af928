"""lm-eval's unmodified client, against its own float32 transformers back end."""

import json

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "a kind of cheese"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom", "Fahrenheit, as everyone knows"]),
    ("1, 2, 3, 4, 5,", ["6, 7, 8", "9", "banana"]),
    ("Question: Which bird hunts at night?\nAnswer:", ["The owl 🦉", "The żuraw", "The hen"]),
    ("She opened the door and", ["walked in.", "walked the in.", "門を開けた"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
]
# 16-bit rounding moves a logprob by hundredths; a misplaced logprob is off by whole units.
TOLERANCE = 0.15


def evaluate(folder, back_end, **model_args):
    """Each continuation's log-likelihood, and whether it is the greedy one."""
    rows = [json.dumps({"context": context, "choices": choices}) for context, choices in QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "questions.yaml").write_text(json.dumps(task))
    results = simple_evaluate(
        model=back_end,
        model_args=model_args,
        tasks=["questions"],
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        batch_size=6,
        device="cpu",
        bootstrap_iters=0,
    )
    return [answer for sample in results["samples"]["questions"] for answer in sample["filtered_resps"]]


def test_loglikelihoods_equal_those_of_the_transformers_back_end(server, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports each load to the internet
    url = f"{server.url}/v1/completions"
    ours = evaluate(tmp_path, "local-completions", base_url=url, model="default", tokenizer=str(model_dir))
    theirs = evaluate(tmp_path, "hf", pretrained=str(model_dir), dtype="float32")
    assert len(ours) == 18
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=TOLERANCE)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
