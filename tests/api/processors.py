"""Logit processors that the tests register."""


def favour(logits, prompt_ids, output_ids, params):
    logits[params["token"]] += 1000


def log_steps(logits, prompt_ids, output_ids, params):
    """Leaves a trace of the worker's own work: one byte for each token that it samples."""
    with open(params["path"], "ab") as log:
        log.write(b".")
