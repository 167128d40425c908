"""Tiny `transformers` models with random weights and their own losses, on padded batches, with the smoke stage."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.false_alarms.cases import Case, dataset_of

PAD, START, END, MASK, WORDS = 0, 1, 2, 3, 32
Sample = dict[str, Tensor]


def _words(least: int = 5, most: int = 14) -> Tensor:
    return torch.randint(MASK + 1, WORDS, (int(torch.randint(least, most, ())),))


def _text() -> Sample:
    ids = torch.cat([torch.tensor([START]), _words(), torch.tensor([END])])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _classified() -> Sample:
    return (sample := _text()) | {"labels": sample["input_ids"][1] % 2}


def _tagged() -> Sample:
    return (sample := _text()) | {"labels": sample["input_ids"] % 2}


def _masked() -> Sample:
    ids = (sample := _text())["input_ids"]
    is_hidden = (torch.rand(len(ids)) < 0.2) | (torch.arange(len(ids)) == 2)
    return sample | {"input_ids": ids.masked_fill(is_hidden, MASK), "labels": ids.masked_fill(~is_hidden, -100)}


def _answered() -> Sample:
    start = torch.randint(1, 4, ())
    return _text() | {"start_positions": start, "end_positions": start + 2}


def _continued() -> Sample:
    return (sample := _text()) | {"labels": sample["input_ids"].clone()}


def _translated() -> Sample:
    return _text() | {"labels": torch.cat([_words(4, 9), torch.tensor([END])])}


def _image() -> Sample:
    return {"pixel_values": torch.randn(3, 32, 32)}


def _labelled_image() -> Sample:
    return _image() | {"labels": torch.randint(2, ())}


def _segmented() -> Sample:
    return _image() | {"labels": torch.randint(2, (32, 32))}


def _captioned() -> Sample:
    return _text() | _image()


def _speech() -> Sample:
    wave = torch.randn(int(torch.randint(400, 800, ())))
    return {"input_values": wave, "attention_mask": torch.ones(len(wave), dtype=torch.long), "labels": _words(3, 6)}


def _transcribed() -> Sample:
    return {"input_features": torch.randn(8, 20), "labels": _words(4, 9)}


def _spectrogram() -> Sample:
    return {"input_values": torch.randn(24, 16), "labels": torch.randint(2, ())}


def _pad(samples: list[Sample], side: str = "right") -> Sample:
    batch = {}
    for name in samples[0]:
        column, fill = [sample[name] for sample in samples], -100 if name == "labels" else PAD
        batch[name] = pad_sequence(column, True, fill, side) if column[0].ndim == 1 else torch.stack(column)
    return batch


_TOKENS = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_BLOCKS = _SIZES | {"intermediate_size": 32}
_ENCODER = _TOKENS | _BLOCKS | {"max_position_embeddings": 32}
_DECODER = _ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
_T5 = _TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": PAD}
_BART = _TOKENS | {"d_model": 16, "decoder_start_token_id": START}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 32}
_VISION = _BLOCKS | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVES = _TOKENS | _BLOCKS | {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4], "mask_time_length": 2}
_WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "feat_extract_norm": "layer"}

_MODELS: dict[str, tuple[Callable[[], Sample], dict[str, Any]]] = {
    "BertForSequenceClassification": (_classified, _ENCODER),
    "BertForQuestionAnswering": (_answered, _ENCODER),
    "RobertaForMaskedLM": (_masked, _ENCODER),
    "DistilBertForSequenceClassification": (_classified, _TOKENS | _SIZES | {"hidden_dim": 32}),
    "ElectraForTokenClassification": (_tagged, _ENCODER | {"embedding_size": 8}),
    "AlbertForMaskedLM": (_masked, _ENCODER | {"embedding_size": 8}),
    "DebertaV2ForSequenceClassification": (_classified, _ENCODER | {"pooler_hidden_size": 16}),
    "GPT2LMHeadModel": (_continued, _TOKENS | _SIZES),
    "GPT2ForSequenceClassification": (_classified, _TOKENS | _SIZES),
    "LlamaForCausalLM": (_continued, _DECODER),
    "MistralForCausalLM": (_continued, _DECODER | {"sliding_window": 4}),
    "Qwen2ForCausalLM": (_continued, _DECODER),
    "Gemma2ForCausalLM": (_continued, _DECODER),
    "GPTNeoXForCausalLM": (_continued, _ENCODER),
    "OPTForCausalLM": (_continued, _TOKENS | _SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "BloomForCausalLM": (_continued, _TOKENS | _SIZES),
    "MambaForCausalLM": (_continued, _TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "MixtralForCausalLM": (_continued, _EXPERTS | {"num_local_experts": 4}),
    "Qwen2MoeForCausalLM": (
        _continued,
        _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    ),
    "SwitchTransformersForConditionalGeneration": (
        _translated,
        _T5
        | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 4},
    ),
    "T5ForConditionalGeneration": (_translated, _T5),
    "BartForConditionalGeneration": (_translated, _BART),
    "MarianMTModel": (_translated, _BART),
    "ViTForImageClassification": (_labelled_image, _VISION),
    "ViTMAEForPreTraining": (_image, _VISION | {f"decoder_{name}": size for name, size in _BLOCKS.items()}),
    "SwinForImageClassification": (
        _labelled_image,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "ResNetForImageClassification": (_labelled_image, _STAGES | {"embedding_size": 8}),
    "ConvNextForImageClassification": (_labelled_image, _STAGES | {"num_stages": 2}),
    "SegformerForSemanticSegmentation": (
        _segmented,
        {
            "hidden_sizes": [8] * 4,
            "depths": [1] * 4,
            "sr_ratios": [2, 2, 1, 1],
            "num_attention_heads": [1] * 4,
            "decoder_hidden_size": 8,
            "strides": [2] * 4,
        },
    ),
    "CLIPModel": (_captioned, {"text_config": _ENCODER, "vision_config": _VISION, "projection_dim": 8}),
    "Wav2Vec2ForCTC": (_speech, _WAVES),
    "WhisperForConditionalGeneration": (_transcribed, _BART | {"num_mel_bins": 8, "max_source_positions": 10}),
    "ASTForAudioClassification": (_spectrogram, _BLOCKS | {"max_length": 24, "num_mel_bins": 16, "patch_size": 8}),
}
_LEFT_PADDED = ("LlamaForCausalLM", "GPT2LMHeadModel")


def _build(name: str, sizes: dict[str, Any]) -> torch.nn.Module:
    model = getattr(transformers, name)
    return model(model.config_class(**sizes))


def _case(name: str, side: str) -> Case:
    sample, sizes = _MODELS[name]
    constants = {"return_loss": True} if name == "CLIPModel" else {}
    config = {
        "datasets": {
            "train": {
                "kind": dataset_of(sample, 64),
                "pipeline": {"kind": lambda samples: _pad(samples, side) | constants},
            }
        },
        "model": {"kind": partial(_build, name, sizes), "optimizer_config": {"kind": "torch.optim.AdamW", "lr": 1e-3}},
        "trainer": {"max_epochs": 3},
    }
    return Case(name + (" padded on the left" if side == "left" else ""), config, smoke=True)


def cases() -> Iterator[Case]:
    transformers.logging.set_verbosity_error()
    yield from (_case(name, "right") for name in _MODELS)
    yield from (_case(name, "left") for name in _LEFT_PADDED)
