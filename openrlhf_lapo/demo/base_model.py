"""Trains the demo's base model from scratch, by imitation of solutions that overthink."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer, get_wsd_schedule

from openrlhf_lapo.demo.task import chains
from openrlhf_lapo.methods.base import Budget
from openrlhf_lapo.methods.lapo import Internalization
from openrlhf_lapo.problems.prompts import PromptBuilder

STEPS = 3000
BATCH_SIZE = 16
LEARNING_RATE = 3e-3
DECLARING_SHARE = 0.4
_IGNORED = -100


def make_tokenizer() -> Any:
    """Qwen2's byte-level pipeline, with one token for each word of the task and each digit."""
    declaration = Internalization().declaration(None, 1)
    assert declaration
    words = [f" {declaration.text} to Wait", declaration.text, "\\boxed"]
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(words, vocab_size=512, show_progress=False)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def make_model(tokenizer: Any) -> Qwen2ForCausalLM:
    config = Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        # vLLM's kernels take no head smaller than 32.
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        rope_theta=1000,
        initializer_range=0.06,
        eos_token_id=tokenizer.eos_token_id,
    )
    return Qwen2ForCausalLM(config)


def train_base_model(folder: Path, template: str, cap: int, seed: int, steps: int = STEPS) -> None:
    torch.manual_seed(seed)
    tokenizer = make_tokenizer()
    model = make_model(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    schedule = get_wsd_schedule(optimizer, steps // 60, steps * 3 // 10, steps, decay_type="linear")
    batches = islice(_batches(tokenizer, template, cap, random.Random(f"base {seed}")), steps)
    for ids, labels in tqdm(batches, "Teaching a new model to overthink", steps, mininterval=5):
        # A fixed divisor weighs all tokens alike, though batches differ in length.
        model(ids, labels=labels, use_cache=False, num_items_in_batch=50 * BATCH_SIZE).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _batches(
    tokenizer: Any, template: str, cap: int, rng: random.Random
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Like a real base model, this one can read past a declaration. Its number is random, and so means nothing."""
    builder, stream = PromptBuilder(tokenizer, template), chains(rng, held_out=False)
    methods = [Internalization(guidance=guidance) for guidance in ("exact", "exact", "range", "outside")]
    while True:
        prompts, solutions = [], []
        for chain in islice(stream, 16 * BATCH_SIZE):
            budget = Budget(rng.randint(10, cap), solved=True, lengths=(rng.randint(10, cap), rng.randint(10, cap)))
            declaration = rng.choice(methods).declaration(budget, cap) if rng.random() < DECLARING_SHARE else None
            prompts.append(builder.text(chain.question, declaration))
            solutions.append(chain.solution(rng) + tokenizer.eos_token)
        # Batches of like lengths waste little on padding.
        pairs = sorted(
            zip(builder.encode(prompts), builder.encode(solutions), strict=True), key=lambda p: len(p[0] + p[1])
        )
        starts = list(range(0, len(pairs), BATCH_SIZE))
        rng.shuffle(starts)
        for start in starts:
            batch = pairs[start : start + BATCH_SIZE]
            ids = [torch.tensor(prompt + solution) for prompt, solution in batch]
            labels = [torch.tensor([_IGNORED] * len(prompt) + solution) for prompt, solution in batch]
            yield pad_sequence(ids, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=_IGNORED)
