def force(logits, prompt_ids, output_ids, params):
    logits[params["token"]] += 1000
