"""BERT with its masked-language-model head, from transformers' own classes."""

import re
import zlib

import torch
from transformers import BertConfig, BertForMaskedLM

from bf16lab.workloads import hub, objectives
from bf16lab.workloads.data.text import masked_batches, sequence_length, token_rows
from bf16lab.workloads.download import fetch
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.workload import Workload

#: Layers, width, and the checkpoint of that size.
SIZES = {
    "bert-small": (4, 512, "google/bert_uncased_L-4_H-512_A-8"),
    "bert-large": (24, 1024, "google-bert/bert-large-uncased"),
}
_MASK, _FIRST_WORD = 103, 1000


def load(options: LoadOptions) -> Workload:
    layers, width, checkpoint = SIZES[options.name]
    if options.pretrained:
        return hub.load_transformer(options, fetch(checkpoint), BertForMaskedLM)
    options.refuse("table_rows")
    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
    )
    length = sequence_length(options, config.max_position_embeddings)

    def hashed_words(text: str) -> list[int]:
        """Random weights need no real vocabulary, only that a word always gets the same id."""
        words = re.findall(r"\w+|\S", text.lower())
        return [_FIRST_WORD + zlib.crc32(word.encode()) % (config.vocab_size - _FIRST_WORD) for word in words]

    if options.data:
        rows = token_rows(options, hashed_words, length)
    else:
        rows = torch.randint(_FIRST_WORD, config.vocab_size, (options.batches, options.batch, length))
    with torch.device("meta"):
        model = BertForMaskedLM(config)
    # transformers' own initialization draws every weight twice, which is most of the loading time.
    model.to_empty(device="cpu").tie_weights()
    for name, weight in model.named_parameters():
        weight.uniform_(-0.035, 0.035).add_(1 if name.endswith("LayerNorm.weight") else 0)
    for name, buffer in model.named_buffers():
        buffer.copy_(torch.arange(buffer.shape[-1]) * name.endswith("position_ids"))
    return Workload.of(
        model,
        masked_batches(rows, _MASK),
        loss=objectives.cross_entropy,
        random_weights=True,
        random_inputs=not options.data,
    )
