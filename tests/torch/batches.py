"""The check that a language model's logits don't depend on the batch. Real models get it too."""

import torch
from torch.testing import assert_close


def check_same_logits_in_any_batch(model, ids):
    """For the first row of `ids`: alone, in the batch, padded on the left, and with a cache."""
    length = ids.shape[1]
    alone = model(ids[:1]).logits[0]

    def check(way, logits):
        assert_close(logits, alone, atol=0, rtol=0, msg=lambda text: f"{way}: {text}")

    check("in a batch", model(ids.flip(0)).logits[-1])

    padded = torch.cat([ids[:, :5], ids], dim=1)
    mask = torch.ones_like(padded)
    mask[0, :5] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    check("padded", model(padded, attention_mask=mask, position_ids=positions).logits[0, 5:])

    cache, parts = None, []
    for tokens in ids[:1].split([3, length - 6, 1, 1, 1], dim=1):
        result = model(tokens, cache=cache, use_cache=True)
        cache = result.cache
        parts.append(result.logits[0])
    check("with a cache", torch.cat(parts))
