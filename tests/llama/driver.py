"""Runs models in libllama through llama-cpp-python, which loads it late and privately.

Usage: driver.py FUNCTION JSON_ARGUMENTS OUTPUT.npy
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import ctypes
import json
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import llama_cpp as llama
import numpy as np

TOKENS = 21


def load(path, mmap=True):
    options = llama.llama_model_default_params()
    options.load_mode = llama.LLAMA_LOAD_MODE_MMAP if mmap else llama.LLAMA_LOAD_MODE_NONE
    model = llama.llama_model_load_from_file(path.encode(), options)
    assert model, f"cannot load {path}"
    return model


def evaluate(model, threads=1, batch=7, lora=None, flash=True):
    """The logits after every seventh token."""
    options = llama.llama_context_default_params()
    options.n_ctx = 256
    if not flash:
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    options.n_batch = options.n_ubatch = 32
    options.n_threads = options.n_threads_batch = threads
    context = llama.llama_init_from_model(model, options)
    if lora:
        adapter = llama.llama_adapter_lora_init(model, lora.encode())
        adapters = (llama.llama_adapter_lora_p_ctypes * 1)(adapter)
        assert llama.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1)) == 0
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    tokens = [index * 37 % vocabulary for index in range(TOKENS)]
    rows = []
    for end in range(batch, TOKENS + 1, batch):
        some = (llama.llama_token * batch)(*tokens[end - batch : end])
        assert llama.llama_decode(context, llama.llama_batch_get_one(some, batch)) == 0
        if end % 7 == 0:
            rows.append(llama.llama_get_logits_ith(context, -1)[:vocabulary])
    llama.llama_free(context)
    return np.array(rows, np.float32)


def logits(path, variants=({},)):
    """For each variant of the options, with the model loaded and unloaded each time."""
    results = []
    for options in map(dict, variants):
        model = load(path, options.pop("mmap", True))
        results.append(evaluate(model, **options))
        llama.llama_model_free(model)
    return results


def side_by_side(first, second):
    """Two contexts of one model and one of another, at once, and the other once it is alone."""
    one, other = load(first), load(second)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(evaluate, [one, one, other]))
    llama.llama_model_free(one)
    return [*results, evaluate(other)]


def histories(path, cache_type="f16"):
    """The logits after each token of one sequence, for each way in which it can be decoded."""
    model = load(path)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    length = 300

    def decode(steps, threads=2, unified=False):
        """A step is a batch of (sequence, position). Sequence 1 is the one that counts."""
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = 2048, 3, unified
        options.n_threads = options.n_threads_batch = threads
        options.type_k = options.type_v = getattr(llama, "GGML_TYPE_" + cache_type.upper())
        context = llama.llama_init_from_model(model, options)
        batch, rows = llama.llama_batch_init(options.n_batch, 0, 1), []
        for step in steps:
            batch.n_tokens = len(step)
            for i, (sequence, position) in enumerate(step):
                batch.token[i] = (position * position + 37 * sequence) % vocabulary
                batch.pos[i], batch.logits[i] = position, True
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            assert llama.llama_decode(context, batch) == 0
            own = [i for i, (sequence, _) in enumerate(step) if sequence == 1]
            rows += [llama.llama_get_logits_ith(context, i)[:vocabulary] for i in own]
        llama.llama_batch_free(batch)
        llama.llama_free(context)
        return rows

    def in_steps(size, sequences=(1,)):
        return [
            [(s, p) for s in sequences for p in range(first, min(first + size, length))]
            for first in range(0, length, size)
        ]

    return [
        decode(in_steps(length)),
        decode(in_steps(length), threads=1),
        decode(in_steps(1)),
        decode(in_steps(70), threads=3),
        decode(in_steps(5, (0, 1, 2))),
        decode(in_steps(1, (0, 1, 2)), unified=True),
        decode(in_steps(100, (2, 1)), unified=True),
    ]


def footprint(path):
    """Peak bytes, the threads while the model is loaded, and the bytes left after unloading it."""
    model = load(path)
    evaluate(model)
    threads = len(os.listdir("/proc/self/task"))
    llama.llama_model_free(model)
    with open("/proc/self/status") as status:
        sizes = {line.split()[0]: int(line.split()[1]) * 1024 for line in status if "kB" in line}
    return [sizes["VmHWM:"], threads, sizes["VmRSS:"]]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    llama.llama_log_set(llama.llama_log_callback(0), None)  # Everything goes to stderr.
    llama.llama_backend_init()
    if os.environ.get("GGML_BACKEND_PATH"):
        ctypes.CDLL(os.environ["LLAMA_CPP_LIB_PATH"] + "/libggml.so").ggml_backend_load_all()
    np.save(sys.argv[3], globals()[sys.argv[1]](**json.loads(sys.argv[2])))
